# Gradient descent whose rate grows by 1% after a good epoch and halves after a bad one.
schedule: bold-driver
lr: 0.3
batch_size: full
precondition: false
