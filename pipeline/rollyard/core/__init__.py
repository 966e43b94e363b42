"""The interfaces that every kind of RL plugs into, and the errors. It imports nothing heavy."""
