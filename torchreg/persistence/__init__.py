"""The run directory: model file, result.json, checkpoints, migrations and TensorBoard events."""
