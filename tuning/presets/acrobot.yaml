env: Acrobot-v1
preset: none
steps: 1e6
params: {epochs: 4}
evaluation: {periodic_episodes: 100}
search:
  trials: 24
  finalist_seeds: 3
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [2e-4, 3e-3]}
    params.rollout_steps: {choice: [32, 64, 128, 256]}
    params.gae_lambda: {uniform: [0.8, 0.98]}
    params.entropy_coef: {log_uniform: [1e-4, 3e-2]}
