# From the plain defaults, on a short budget and the default space: rollyard tune FILE
env: ../envs/inventory.py:Inventory
env_config: {lead_time: 4}
steps: 2e5
evaluation:
  baseline: ../envs/inventory.py:base_stock
search:
  trials: 24
  finalist_seeds: 3
