"""The exact solvers, and the plan that chooses one."""
