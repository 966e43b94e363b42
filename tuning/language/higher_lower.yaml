# Guess a number from 1 to 3, and guess again after a hint.
name: higher_lower
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
env: ../../envs/text_games.py:HigherLower
steps: 2000
# A group shares its number, so an update needs many groups, or it only learns to say that one.
params: {max_new_tokens: 8, batch_size: 64, group_size: 4}
evaluation: {every: 1000, episodes: 400, periodic_episodes: 100}
resources: {cpus: 2}
