env: Walker2d-v5
preset: none
steps: 1e6
params: {num_envs: 8, rollout_steps: 256, minibatch_size: 128, lr: 4e-4}
policy: {log_std_init: -0.7}
evaluation: {episodes: 20}
search:
  method: random
  trials: 8
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [2e-4, 8e-4]}
    params.rollout_steps: {choice: [256, 512]}
    policy.activation: {choice: [tanh, relu]}
    policy.log_std_init: {uniform: [-1.5, -0.5]}
