"""Cross-validation of penalties, degrees and curves."""
