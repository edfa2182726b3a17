"""The steps of a fit: read, preprocess, select, solve, refit, infer and save."""
