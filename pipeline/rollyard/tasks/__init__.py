"""What is being learned: one folder for each kind of task."""
