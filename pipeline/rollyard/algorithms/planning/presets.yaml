# Settings for known environments, by algorithm and a regular expression for the name.
alphazero:
  pettingzoo.classic.tictactoe_v3(:\w+)?|classic/tictactoe([-_]v3)?:
    steps: 1.5e5
    # With many random moves, it keeps meeting the openings that it would not play itself.
    params: {epsilon: 0.25, updates_per_step: 0.06}
  pettingzoo.classic.connect_four_v3(:\w+)?|classic/connect_four([-_]v3)?:
    steps: 6e5
muzero:
  pettingzoo.classic.tictactoe_v3(:\w+)?|classic/tictactoe([-_]v3)?:
    steps: 2e5
    params:
      num_envs: 64
      epsilon: 0.25
      td_lambda: 0.7
      buffer_size: 5e4
      updates_per_step: 0.06
      unroll_steps: 3
      lr: 3e-3
    policy: {hidden: [256]}
  CartPole-v1:
    steps: 8e4
    params: {simulations: 8, epsilon: 0, gamma: 0.97, buffer_size: 1e4, unroll_steps: 2}
    evaluation: {periodic_episodes: 16}
