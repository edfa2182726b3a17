"""The first pass over the training rows: terms, imputation and moments."""
