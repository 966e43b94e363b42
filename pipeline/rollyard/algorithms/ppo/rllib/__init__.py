"""The config, env runner, learner and module through which RLlib places and restores PPO."""
