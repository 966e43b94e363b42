env: ../envs/drone_hover.py:DroneHover
env_config: {mass: 1.2, gusts: 2.0}
steps: 1e5
