# As dpo.yaml, with a loss that aims at a fixed margin.
name: ipo
model: distilbert/distilgpt2
algorithm: ipo
dataset: data/pairs.jsonl
steps: 320
params: {lr: 3e-4, beta: 0.5, max_new_tokens: 16}
evaluation: {dataset: data/pairs_held_out.jsonl}
resources: {cpus: 2}
