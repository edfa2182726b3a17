"""Mini-batch SGD. This is the only package that imports Lightning and torchmetrics."""
