env: ../envs/transmitters.py:Transmitters
steps: 1e5
params: {rollout_steps: 64, epochs: 3, gamma: 1, gae_lambda: 0.7, lr: 2e-3}
policy: {picks: observation, hidden: [32, 32]}
evaluation:
  episodes: 300
  periodic_episodes: 100
  baseline: ../envs/transmitters.py:most_traffic_for_its_conflicts
  scenarios:
    five_times: {nodes: 100}
