# Open the right box, and then say the word in it. See docs/text-environments.md.
name: boxes
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
env: ../../envs/text_games.py:Boxes
steps: 960
params: {max_new_tokens: 8}
evaluation: {every: 320}
resources: {cpus: 2}
