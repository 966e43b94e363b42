env: Swimmer-v5
preset: none
steps: 1e6
params: {num_envs: 8, rollout_steps: 512, lr: 6e-4, gamma: 0.9999, gae_lambda: 0.98}
evaluation: {episodes: 20}
search:
  method: random
  trials: 4
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [3e-4, 1e-3]}
    params.gae_lambda: {uniform: [0.97, 0.995]}
