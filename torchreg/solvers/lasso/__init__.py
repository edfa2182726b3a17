"""Coordinate descent for L1 penalties and sign constraints."""
