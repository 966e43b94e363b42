# The task of ppo.yaml, without a value head.
name: rloo
model: distilbert/distilgpt2
algorithm: rloo
dataset: data/prompts.jsonl
reward:
  classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
steps: 480
params: {lr: 1e-3, max_new_tokens: 16, kl_coef: 0.04}
evaluation: {dataset: data/prompts_held_out.jsonl}
resources: {cpus: 2}
