env: ../envs/drone_hover.py:DroneHover
env_config: {mass: 1.2, gusts: 2.0}
steps: 2e6
params: {epochs: 6, gamma: 0.95}
evaluation:
  baseline: ../envs/drone_hover.py:pd_control
