# It learns against its own past versions, and is chosen and scored in each seat against the
# heuristic. The baseline is that heuristic in the same seats.
env: ../envs/ad_auction.py:AdAuction
agents:
  self_play: league
steps: 3e5
params: {num_envs: 32, rollout_steps: 64, epochs: 4, gamma: 1}
policy: {log_std_init: -1}
evaluation:
  episodes: 300
  periodic_episodes: 60
  opponent: ../envs/ad_auction.py:paced_shading
  baseline: ../envs/ad_auction.py:paced_shading
