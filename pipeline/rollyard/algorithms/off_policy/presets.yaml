# Settings for known environments, by algorithm and a regular expression for the id. They go between
# the defaults and the experiment file; `preset: none` leaves them out. They come from a few runs on
# seeds 1 to 14.
dqn:
  CartPole-v1:
    steps: 5e4
    params: {n_step: 10, gamma: 0.995, buffer_size: 1e4}  # to see a slow drift off the track coming
    evaluation: {periodic_episodes: 100}  # a rare fall decides the mean
  MountainCar-v0:
    params: {exploration: count}  # without it, about one seed in ten never finds the goal
  LunarLander-v3: {steps: 3e5}
rainbow:
  CartPole-v1:
    steps: 5e4
    evaluation: {periodic_episodes: 100}
  LunarLander-v3: {steps: 3e5}
ddpg:
  Pendulum-v1: {steps: 2e4}
td3:
  Pendulum-v1: {steps: 2e4}
  HalfCheetah-v5:
    steps: 3e5
    params: {buffer_size: 3e5, lr: 2e-3, gamma: 0.98, n_step: 1, tau: 0.02, action_noise: white}
    policy: {hidden: [128, 128]}
sac:
  Pendulum-v1: {steps: 2e4}
  HalfCheetah-v5:
    steps: 3e5
    params: {buffer_size: 3e5, lr: 2e-3, gamma: 0.98, n_step: 1, tau: 0.02, action_noise: white}
    policy: {hidden: [128, 128]}
  # Every step costs the same, so until it finds the goal its policy has no reason to change.
  (Acrobot-v1|MountainCar-v0):
    params: {exploration: rnd}
  dm_control/.*:
    steps: 2e5
    params: {buffer_size: 2e5}
    policy: {hidden: [128, 128]}
    evaluation: {episodes: 20, periodic_episodes: 4}
