env: ../envs/dispatch.py:Dispatch
steps: 1.5e6
params: {epochs: 3, gae_lambda: 0.7, lr: 2e-3, minibatch_size: 512, num_envs: 32}
policy: {picks: observation}
evaluation:
  episodes: 1000
  periodic_episodes: 300
  baseline: ../envs/dispatch.py:best_fee_an_hour
  scenarios:
    five_times: {calls: 50}
