# Tell a favourable review from an unfavourable one.
name: reward_model
model: distilbert/distilgpt2
algorithm: reward_model
dataset: data/pairs.jsonl
steps: 480
params: {lr: 5e-4}
evaluation: {dataset: data/pairs_held_out.jsonl}
resources: {cpus: 2}
