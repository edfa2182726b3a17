"""Matrix products, factorizations and iterative solvers, with every device branch and rank threshold."""
