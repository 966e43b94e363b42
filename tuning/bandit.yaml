# RL²: the policy meets each bandit for 4 episodes of 10 pulls, and must find its best arm.
env: ../envs/bandit.py:Bandit
meta: {episodes: 4}
steps: 2e6
params: {num_envs: 128, rollout_steps: 40, minibatch_size: 640, epochs: 3, lr: 3e-3, gae_lambda: 0.5, entropy_coef: 0.02, entropy_schedule: linear}
policy: {hidden: [32], memory_size: 32}
evaluation:
  episodes: 2000
  periodic_episodes: 300
  baseline: ../envs/bandit.py:EpsilonGreedy
