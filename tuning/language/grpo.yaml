# Say which of two numbers is larger, within a few tokens.
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
dataset: data/larger.jsonl
# With must_finish, a wrong answer beats one that is cut off, so the first groups already teach.
reward: {check: number, must_finish: true}
steps: 1280
params: {lr: 3e-4, max_new_tokens: 8}
resources: {cpus: 2}
