# Settings for known environments, by algorithm and a regular expression for the id. They go between
# the defaults and the experiment file; `preset: none` leaves them out. Most only set a budget.
dqn: &action_values
  CartPole-v1:
    steps: 5e4
    evaluation: {periodic_episodes: 100}  # a rare fall decides the mean
rainbow:
  <<: *action_values
  LunarLander-v3: {steps: 3e5}
ddpg: &actor_critics
  Pendulum-v1: {steps: 2e4}
td3: *actor_critics
sac:
  <<: *actor_critics
  # Every step costs the same, so until it finds the goal its policy has no reason to change.
  (Acrobot-v1|MountainCar-v0):
    params: {exploration: rnd}
  dm_control/.*:
    evaluation: {episodes: 20, periodic_episodes: 4}
