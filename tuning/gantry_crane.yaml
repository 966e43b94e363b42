env: ../envs/gantry_crane.py:GantryCrane
steps: 2e6
params: {minibatch_size: 1024, gamma: 0.97}
policy: {frames: 6, activation: tanh}
evaluation:
  baseline: ../envs/gantry_crane.py:AntiSway
