# Prefer the favourable review of each pair.
name: dpo
model: distilbert/distilgpt2
algorithm: dpo
dataset: data/pairs.jsonl
steps: 320
params: {lr: 1e-4, max_new_tokens: 16}
evaluation: {dataset: data/pairs_held_out.jsonl}
resources: {cpus: 2}
