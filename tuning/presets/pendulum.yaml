env: Pendulum-v1
preset: none
steps: 1e5
params: {rollout_steps: 64, minibatch_size: 128, gamma: 0.95}
search:
  trials: 30
  finalist_seeds: 4
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [5e-4, 1e-2]}
    params.rollout_steps: {choice: [16, 32, 64, 128]}
    params.gamma: {uniform: [0.9, 0.99]}
    params.gae_lambda: {uniform: [0.7, 0.98]}
