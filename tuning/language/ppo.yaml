# Continue a neutral opening so that a sentiment classifier calls it positive.
name: ppo
model: distilbert/distilgpt2
algorithm: ppo
dataset: data/prompts.jsonl
reward:
  classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
steps: 640
params: {lr: 3e-4, max_new_tokens: 16, kl_coef: 0.04}
evaluation: {dataset: data/prompts_held_out.jsonl}
resources: {cpus: 2}
