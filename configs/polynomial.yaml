# Powers and products up to a cross-validated degree, thinned by the lasso.
degree: auto
l1: auto
