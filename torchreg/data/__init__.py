"""The row store, its blocks and splits, and the reduction over blocks, threads and processes."""
