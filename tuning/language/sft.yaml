# Learn the form of a short review.
name: sft
model: distilbert/distilgpt2
algorithm: sft
dataset: data/reviews.jsonl
steps: 320
params: {lr: 1e-3, max_new_tokens: 16}
evaluation: {dataset: data/reviews_held_out.jsonl}
resources: {cpus: 2}
