"""The typed result of a fit, and the tables, tests and predictions derived from it."""
