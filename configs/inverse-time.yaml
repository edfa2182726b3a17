# Mini-batch SGD at the rate lr / t in epoch t. Without lr, a stable rate is estimated.
schedule: inverse-time
batch_size: 128
