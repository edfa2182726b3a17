# Many rows: SGD alone, in large batches, on the GPU if there is one.
solver: sgd
batch_size: 262144
validation: 0.01
