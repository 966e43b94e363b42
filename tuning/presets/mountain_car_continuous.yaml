# The preset keeps the starting settings. Less noise wins by two points, but can stand still.
env: MountainCarContinuous-v0
preset: none
steps: 2e5
params: {gamma: 0.9999}
policy: {log_std_init: 1.0}
search:
  trials: 10
  finalist_seeds: 4
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [3e-4, 3e-3]}
    policy.log_std_init: {uniform: [0.5, 1.5]}
