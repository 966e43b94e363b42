env: LunarLander-v3
preset: none
steps: 1e6
params: {rollout_steps: 256, epochs: 6, gamma: 0.999, gae_lambda: 0.98, entropy_coef: 0.01}
search:
  method: random
  trials: 6
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [5e-4, 2e-3]}
    params.rollout_steps: {choice: [128, 256]}
    params.epochs: {choice: [6, 10]}
    params.entropy_coef: {log_uniform: [3e-3, 2e-2]}
