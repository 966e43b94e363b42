env: MountainCar-v0
preset: none
steps: 1e6
params: {rollout_steps: 16, minibatch_size: 64, epochs: 4, gae_lambda: 0.98}
evaluation: {periodic_episodes: 50}
search:
  trials: 16
  finalist_seeds: 4
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [3e-4, 3e-3]}
    params.rollout_steps: {choice: [16, 32]}
    params.entropy_coef: {log_uniform: [1e-4, 3e-2]}
