# Answer which of two numbers is larger, and say nothing else.
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
dataset: data/larger.jsonl
reward: exact_answer
steps: 1600
params: {lr: 3e-4, max_new_tokens: 6}
resources: {cpus: 2}
