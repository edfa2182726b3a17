# Ordinary least squares on every row, with robust standard errors.
validation: 0
covariance: robust
