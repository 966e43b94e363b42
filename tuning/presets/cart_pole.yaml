env: CartPole-v1
preset: none
steps: 1e5
params: {rollout_steps: 64, minibatch_size: 128, epochs: 4}
search:
  trials: 10
  finalist_seeds: 4
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [3e-4, 3e-3]}
    params.gae_lambda: {uniform: [0.8, 0.98]}
