# The lasso, with the penalty chosen by cross-validation. Useless columns get exactly 0.
l1: auto
