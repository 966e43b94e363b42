"""The processes of a command, and running trials through Ray Tune."""
