# One agent and many observers: each env runner is a process that plays its share of the envs with
# the agent's latest weights, and the agent learns from all their episodes with REINFORCE.
# There can be one runner for each core, here or on a cluster.
env: CartPole-v1
algorithm: reinforce
resources: {env_runners: 2}
params: {num_envs: 16, rollout_steps: 256}
# It stops when the env counts as solved: a mean return of 475 over 100 episodes.
target_return: 475
evaluation: {every: 2e4, periodic_episodes: 100}
