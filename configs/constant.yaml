# Textbook gradient descent: w -= lr * gradient, on standardized terms. Without lr, a stable rate is estimated.
schedule: constant
batch_size: full
precondition: false
