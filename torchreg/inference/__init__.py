"""Covariances, Wald tests, intervals, influence and screening."""
