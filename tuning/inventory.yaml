env: ../envs/inventory.py:Inventory
env_config: {lead_time: 4}
info_metrics: [lost_sales]
steps: 1e6
params: {gamma: 0.95}
evaluation:
  baseline: ../envs/inventory.py:base_stock
