"""Fixed effects as a reduction: demeaning eliminates large categories from any weighted least-squares problem.

A category is demeaned if the reduction eliminates it. It is absorbed if the formula lists it after `|`, which also
leaves it unpenalized and out of the coefficient table. Absorbed categories are always demeaned. The slopes of one
large category, as in `C(a)*x`, are eliminated with its levels. The other terms are ordinary. Sums over rows run on the
fit's device, as does the solve for levels without slopes. The resulting functions are on the host.
"""
