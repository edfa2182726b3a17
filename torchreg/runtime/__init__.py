"""Devices, transfers, threads, process groups, atomic writes and the caller's global state."""
