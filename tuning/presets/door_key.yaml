env: MiniGrid-DoorKey-5x5-v0
preset: none
steps: 1e5
params: {num_envs: 8, minibatch_size: 128, epochs: 4, entropy_coef: 0.01}
search:
  method: random
  trials: 6
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [3e-4, 2e-3]}
    params.epochs: {choice: [4, 10]}
    params.entropy_coef: {log_uniform: [1e-3, 2e-2]}
