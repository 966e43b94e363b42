# Write a product out for the env to compute, and then repeat its result.
name: calculator
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
env: ../../envs/text_games.py:Calculator
steps: 960
params: {max_new_tokens: 12}
evaluation: {every: 320}
resources: {cpus: 2}
