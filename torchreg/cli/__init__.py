"""Command-line flags, exit statuses and signal handling."""
