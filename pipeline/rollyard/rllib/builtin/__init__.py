"""RLlib's own algorithms, behind Rollyard's settings, envs, datasets and exported policy."""
