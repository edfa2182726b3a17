# Ridge, with the penalty chosen by cross-validation.
l2: auto
