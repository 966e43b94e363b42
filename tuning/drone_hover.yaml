env: ../envs/drone_hover.py:DroneHover
env_config: {mass: 1.2, gusts: 2.0}
steps: 2e6
params: {gamma: 0.95}
evaluation:
  baseline: ../envs/drone_hover.py:pd_control
