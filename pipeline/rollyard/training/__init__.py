"""One trial: the loop that samples and learns, its processes, checkpoints and record."""
