env: HalfCheetah-v5
preset: none
steps: 1e6
params: {num_envs: 8, minibatch_size: 128, lr: 5e-4, gamma: 0.98, gae_lambda: 0.92}
policy: {activation: relu, log_std_init: -1}
evaluation: {episodes: 20}
search:
  method: random
  trials: 8
  finalist_seeds: 0
  confirm_seeds: 0
  space:
    params.lr: {log_uniform: [2e-4, 1e-3]}
    params.rollout_steps: {choice: [64, 128, 256]}
    policy.activation: {choice: [tanh, relu]}
    policy.log_std_init: {uniform: [-2, -0.5]}
