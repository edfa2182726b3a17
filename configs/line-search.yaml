# Steepest descent: each step takes the rate that minimizes the loss along it.
schedule: line-search
batch_size: full
precondition: false
