name: CartPole-v1
env: CartPole-v1
env_config: {}
max_episode_steps: null
wrappers: []
action_masks: true
info_metrics: []
algorithm: ppo
preset: auto
steps: 40960
target_return: null
seed: 0
params:
  num_envs: 8
  rollout_steps: 64
  minibatch_size: 128
  sequence_steps: 32
  epochs: 4
  lr: 0.003
  lr_schedule: linear
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  clip_schedule: constant
  entropy_coef: 0.0
  entropy_schedule: constant
  value_coef: 0.5
  max_grad_norm: 0.5
  target_kl: null
  normalize_observations: true
  normalize_rewards: true
  clip_rewards: null
  normalize_advantages: true
  level_critic: true
  engine: torch
schedule: {}
policy:
  hidden:
  - 16
  activation: tanh
  log_std_init: 0.0
  frames: 1
  memory: none
  memory_size: 64
  convolutions: null
  custom: null
  custom_config: {}
evaluation:
  episodes: 100
  periodic_episodes: 10
  every: null
  max_steps: null
  baseline: null
  env_config: null
resources:
  env_runners: 0
  learners: 0
  gpus: 0.0
  cpus: 1
  restarts: 3
  step_timeout: null
runtime_env:
  pip: []
  env_vars: {}
storage: /tmp/project-1/runs
tracking_uri: null
