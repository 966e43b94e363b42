env: Hopper-v5
preset: none
steps: 1e6
params: {num_envs: 8, rollout_steps: 256, minibatch_size: 128, lr: 4e-4, gamma: 0.995}
policy: {log_std_init: -0.7}
evaluation: {episodes: 20}
search:
  method: random
  trials: 4
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [2e-4, 1e-3]}
    params.gamma: {choice: [0.99, 0.995, 0.999]}
    policy.log_std_init: {uniform: [-1.5, -0.5]}
