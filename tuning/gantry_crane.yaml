env: ../envs/gantry_crane.py:GantryCrane
steps: 2e6
params: {gamma: 0.97}
policy: {frames: 6}
evaluation:
  baseline: ../envs/gantry_crane.py:AntiSway
