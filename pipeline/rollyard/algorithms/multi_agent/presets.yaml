# Settings for known environments, by algorithm and a regular expression for the name.
ppo:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: &on_policy_spread
    steps: 6e5
    params: {minibatch_size: 512, epochs: 4, lr: 3e-3, gamma: 0.9, gae_lambda: 0.8, entropy_coef: 0.01}
    evaluation: {periodic_episodes: 100}
  pettingzoo.classic.tictactoe_v3(:\w+)?|classic/tictactoe([-_]v3)?:
    steps: 4e5
    params:
      num_envs: 32
      rollout_steps: 32
      epochs: 4
      lr: 2e-3
      gamma: 1
      gae_lambda: 0.6
      entropy_coef: 0.2  # it must keep meeting the openings that it would not play itself
    policy: {hidden: [128, 128], activation: relu}
  pettingzoo.classic.connect_four_v3(:\w+)?|classic/connect_four([-_]v3)?:
    steps: 7e5
    params:
      num_envs: 64
      rollout_steps: 32
      epochs: 4
      lr: 2e-3
      gamma: 0.8
      gae_lambda: 0.5
      entropy_coef: 0.3  # with little, it learns only its own few lines of play
      normalize_observations: false
    policy: {hidden: [128, 128], activation: relu}
mappo:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: *on_policy_spread
maddpg:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: &off_policy_spread
    steps: 2e5
    params: {gamma: 0.9, n_step: 3}
    evaluation: {periodic_episodes: 100}
dqn:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: *off_policy_spread
vdn:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: *off_policy_spread
qmix:
  mpe2.simple_spread_v4(:parallel_env)?|mpe/simple_spread([-_]v4)?: *off_policy_spread
