"""Looking ahead: the search that AlphaZero and MuZero share, in training and when they act."""
