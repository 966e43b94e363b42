# RL²: the policy meets each bandit for 4 episodes of 10 pulls, and must find its best arm.
env: ../envs/bandit.py:Bandit
meta: {episodes: 4}
steps: 1e6
params:
  num_envs: 128
  rollout_steps: 40
  minibatch_size: 640
  epochs: 2
  lr: 1e-2
  gamma: 0.97
  gae_lambda: 0.3
  entropy_coef: 0.05
  entropy_schedule: linear
policy: {hidden: [64], activation: relu, memory_size: 32}
evaluation:
  episodes: 2000
  periodic_episodes: 500
  every: 5e5  # it takes many tasks to tell two good policies apart
  baseline: ../envs/bandit.py:EpsilonGreedy
