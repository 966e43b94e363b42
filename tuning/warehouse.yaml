# Four robots with one policy, beside the rule of going to the nearest order.
env: ../envs/warehouse.py:Warehouse
algorithm: ppo
steps: 5e5
params:
  num_envs: 32
  rollout_steps: 64
  minibatch_size: 512
  epochs: 4
  lr: 3e-3
  gamma: 0.95
  gae_lambda: 0.8
  entropy_coef: 0.005
evaluation:
  periodic_episodes: 50
  baseline: ../envs/warehouse.py:NearestOrder
