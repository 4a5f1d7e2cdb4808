"""A synthetic phone shop whose true effects are known."""
