# Mini-batch SGD whose rate falls to zero along half a cosine.
schedule: cosine
epochs: 30
batch_size: 128
