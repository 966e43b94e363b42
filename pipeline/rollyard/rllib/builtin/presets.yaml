# Settings for known environments, by algorithm and a regular expression for the id. They go between
# the defaults and the experiment file; `preset: none` leaves them out. They come from a few runs on
# seeds 0 to 3.
rllib_ppo:
  CartPole-v1: {steps: 1e5}
  Pendulum-v1:
    steps: 1e5
    params: {minibatch_size: 128, lr: 3e-3, gamma: 0.95, gae_lambda: 0.85}
  MountainCar-v0:
    steps: 4e5
    params:
      rollout_steps: 32
      minibatch_size: 128
      epochs: 4
      lr: 1.44e-3
      gae_lambda: 0.98
      entropy_coef: 1.1e-3
  MountainCarContinuous-v0:
    steps: 1e5
    params: {gamma: 0.9999, entropy_coef: 0.01}
appo:
  (CartPole|Acrobot)-v1: {steps: 2e5}
  Pendulum-v1:
    steps: 8e5
    params: {lr: 2e-3, gamma: 0.9, entropy_coef: 1e-3}
  MountainCar-v0:
    steps: 6e5
    params: {rollout_steps: 32, lr: 2e-3, entropy_coef: 1e-3}
  MountainCarContinuous-v0:
    steps: 3e5
    params: {num_envs: 8, rollout_steps: 256, epochs: 4, gamma: 0.999, entropy_coef: 0}
impala:
  CartPole-v1:
    steps: 3e5
    params: {rollout_steps: 32, lr: 2e-3}
  Pendulum-v1:
    steps: 1e6
    params: {rollout_steps: 8, lr: 2e-3, gamma: 0.9, entropy_coef: 3e-4}
  MountainCar-v0:
    steps: 5e5
    params: {rollout_steps: 32, lr: 2e-3, entropy_coef: 1e-3}
  MountainCarContinuous-v0:
    steps: 3e5
    params: {num_envs: 8, rollout_steps: 256, gamma: 0.999, entropy_coef: 0}
dreamerv3:
  CartPole-v1:
    steps: 4000
    params: {model_size: micro, lr: 3e-3, gamma: 0.99, sequence_steps: 8}
  (minigrid:)?MiniGrid-Empty-Random-[56]x[56](-v0)?:  # chosen for tuning/dreamer_from_pixels.yaml
    steps: 8000
    params: {gamma: 0.95, horizon: 8, sequence_steps: 8, normalize_rewards: true}
