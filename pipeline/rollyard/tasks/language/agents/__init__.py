"""Episodes of several turns, in which a language model acts in a text env and calls tools."""
