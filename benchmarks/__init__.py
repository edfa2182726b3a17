"""Timings of torchreg beside the tools that people would otherwise run. See docs/benchmarks.md."""
