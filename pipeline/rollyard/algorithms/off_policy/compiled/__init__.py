"""The off-policy losses for plain MLPs, with their gradients derived by hand."""
