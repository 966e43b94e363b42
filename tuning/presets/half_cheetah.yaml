# Whether a seed learns to run, or settles for a crawl, shows in the first fifth of the preset's
# million steps. So this sweep spends its time on seeds, at the rate that the preset starts with.
env: HalfCheetah-v5
preset: none
steps: 2e5
params:
  num_envs: 8
  rollout_steps: 256
  minibatch_size: 64
  lr: 3e-4
  lr_schedule: constant
  gamma: 0.98
  gae_lambda: 0.92
policy: {activation: relu, log_std_init: -1}
evaluation: {episodes: 8, periodic_episodes: 2}
search:
  method: random
  trials: 6
  finalists: 2
  finalist_seeds: 4
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [1.5e-4, 4e-4]}
    params.gamma: {choice: [0.98, 0.99]}
    policy.log_std_init: {uniform: [-1.3, -0.7]}
