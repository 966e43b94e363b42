# Settings for known environments, by algorithm and a regular expression for the name.
alphazero:
  pettingzoo.classic.tictactoe_v3(:\w+)?:
    steps: 1.5e5
    # With many random moves, it keeps meeting the openings that it would not play itself.
    params: {epsilon: 0.25, updates_per_step: 0.06}
  pettingzoo.classic.connect_four_v3(:\w+)?:
    steps: 1e6
muzero:
  pettingzoo.classic.tictactoe_v3(:\w+)?:
    steps: 2e5
    params: {epsilon: 0.25, updates_per_step: 0.06, unroll_steps: 3, lr: 3e-3}
    policy: {hidden: [256]}
  CartPole-v1:
    steps: 1e5
