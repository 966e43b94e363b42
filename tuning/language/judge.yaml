# A judge model scores each completion by written principles, so the score is model-labelled.
name: judge
model: distilbert/distilgpt2
algorithm: grpo
dataset: data/prompts.jsonl
reward:
  judge: google/flan-t5-base
  principles:
    - The response expresses a positive opinion.
steps: 320
params: {lr: 1e-3, max_new_tokens: 16}
evaluation: {dataset: data/prompts_held_out.jsonl}
resources: {cpus: 2}
