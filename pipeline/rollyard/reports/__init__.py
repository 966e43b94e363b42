"""What many runs say together: statistics over seeds, the trial table and the report."""
