"""The objective J: its loss, its penalty, the sufficient statistics of the rows, and its curvature."""
