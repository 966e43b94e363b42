# Learn from rated reviews, most of them unfavourable. The classifier only gives the score.
name: ilql
model: distilbert/distilgpt2
algorithm: ilql
dataset: data/rewarded.jsonl
reward:
  classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
steps: 1600
params: {lr: 1e-3, max_new_tokens: 16}
evaluation: {dataset: data/prompts_held_out.jsonl}
resources: {cpus: 2}
