env: ../envs/inventory.py:Inventory
env_config: {lead_time: 4}
info_metrics: [lost_sales]
steps: 1e6
params: {num_envs: 32, minibatch_size: 512, gamma: 0.95, gae_lambda: 0.9}
evaluation:
  baseline: ../envs/inventory.py:base_stock
