# Needs the box2d extra. Stops as soon as periodic evaluation reaches the target.
env: LunarLander-v3
target_return: 250
evaluation: {every: 5e4, periodic_episodes: 20}
