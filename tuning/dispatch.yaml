env: ../envs/dispatch.py:Dispatch
steps: 5e5
policy: {picks: observation}
evaluation:
  episodes: 300
  periodic_episodes: 100
  baseline: ../envs/dispatch.py:most_loss_an_hour
  scenarios:
    five_times: {calls: 50}
