# Settings for known environments, by algorithm and Gymnasium id. They go between the defaults
# and the experiment file; `preset: none` leaves them out. benchmarks/scores.py checks them.
ppo:
  CartPole-v1:
    steps: 1e5
    params: {rollout_steps: 64, minibatch_size: 128, epochs: 4}
  Acrobot-v1:
    steps: 5e5
    params: {epochs: 4}
  Pendulum-v1:
    steps: 2e5
  MountainCar-v0:
    steps: 1e6
    params: {rollout_steps: 16, minibatch_size: 64, epochs: 4, gae_lambda: 0.98}
  MountainCarContinuous-v0:
    steps: 1e5
    params: {gamma: 0.9999}
    policy: {log_std_init: 1.0}  # with less noise it can settle for standing still
  LunarLander-v3:
    steps: 1e6
    params: {rollout_steps: 256, epochs: 6, gamma: 0.999, gae_lambda: 0.98, entropy_coef: 0.01}
