"""The normal equations of the demeaned categories alone: a kernel that works on levels, never on rows.

The largest category's block is diagonal, so it is eliminated exactly. The Schur complement that remains for the other
categories is factorized if it is small, and otherwise solved by preconditioned conjugate gradients. Products run
on the device of the tables. The search for components and the banded preconditioner are sequential, and use the host.

Levels are well mixed if the graph in which each row links its levels is well connected, as under random assignment.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.conjugate_gradient import solve_cg, wrap_column_operator
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_native, to_numpy, to_tensor
from torchreg.linalg.factorization import SCHUR_EIGENVALUE_ATOL, decompose_psd
from torchreg.linalg.sparse_matrix import SparseMatrix, to_host
from torchreg.model.params import Coefficients
from torchreg.runtime.progress import track_progress
from torchreg.solvers.fixed_effects.cross_tabulation import CrossTabulation, Table, count_elements, to_fastest_format
from torchreg.solvers.fixed_effects.level_sums import PairWeights
from torchreg.solvers.fixed_effects.slopes import Orthogonalization

type Operator = Callable[[NativeArray], NativeArray]  # on (levels outside the largest category, columns) arrays
MAX_FACTORIZED_LEVELS = 500  # outside the largest category
SQUARED_RESIDUAL_RTOL = 1e-20  # the mean square of the levels' mean residuals, relative to that of the column
MAX_ITERATIONS = 20_000
MAX_RESTARTS = 20
TRIAL_ITERATIONS = 3
MAX_TRIAL_RATE = 0.25  # on well-mixed levels, each iteration multiplies the squared residual by at most this
MAX_GPU_TRIAL_RATE = 0.8  # allows about 200 iterations, which avoids forming the complement on the host
GPU_COMPLEMENT_COLUMNS = 32  # that a GPU computes at a time, for a factorization
MAX_COMPLEMENT_MULTIPLICATIONS = 2**28  # to form the complement explicitly
MAX_BAND_MULTIPLICATIONS = 2**32
MAX_BAND_ELEMENTS = 2**25
CONNECTING_PAIRS_PER_LEVEL = 30  # this many pairs connect all levels, if they are well mixed
DAMPING = 1e-9  # relative to each level's weight. It keeps a singular complement positive definite despite rounding


class LevelSolution(NamedTuple):
    effects: NativeArray  # (levels, columns)
    residual: NativeArray  # of the equations, for the levels outside the largest category
    converged: bool


class LevelSystem:
    """(C'WC + diag(ridge)) effects = sums, where C holds the categories' indicators and W the row weights.

    `weights` maps each category's key, the largest category first, to the weights of its levels. They and
    `pair_weights` are all on the host or all on one GPU.

    C also holds the groups `slope_keys`, which require the host. In `weights` they come first or directly follow their
    category, and only their lengths are used. After `orthogonalization`, they count as part of the largest category.
    """

    def __init__(
        self,
        weights: dict[int, NativeArray],
        pair_weights: PairWeights,
        ridge: np.ndarray | float = 0.0,
        shows_progress: bool = False,
        slope_keys: Sequence[int] = (),
    ) -> None:
        self._weights = {key: to_numpy(level_weights) for key, level_weights in weights.items()}
        self._pair_weights = pair_weights
        self._ridge = ridge
        self._shows_progress = shows_progress
        self._slope_keys, keys = slope_keys, list(weights)
        block_size = 1 + keys.index(slope_keys[-1]) if slope_keys else 1
        self._eliminated_keys, self._other_keys = keys[:block_size], keys[block_size:]
        self.eliminated_count = sum(len(weights[key]) for key in self._eliminated_keys)
        diagonal = np.concatenate(list(self._weights.values())) + ridge
        eliminated, diagonal = np.split(diagonal, [self.eliminated_count])
        self.orthogonalization = self._orthogonalize_slopes() if slope_keys else None
        if self.orthogonalization:
            eliminated = self.orthogonalization.pivots
        self.inverse_weight = 1 / np.where(eliminated > 0, eliminated, np.inf)
        columns = diagonal[:, None], np.where(diagonal > 0, diagonal, 1.0)[:, None]
        self._diagonal, self._scales = (convert_like(column, weights[keys[0]]) for column in columns)
        self._is_on_gpu = isinstance(self._scales, Tensor)
        self.is_factorized = len(diagonal) <= MAX_FACTORIZED_LEVELS

    def to(self, device: torch.device) -> "LevelSystem":
        """Return the system on the host, which `device` must be."""
        assert device.type == "cpu"
        if not self._is_on_gpu:
            return self
        pair_weights = {pair: to_host(table) for pair, table in self._pair_weights.items()}
        return LevelSystem(self._weights, pair_weights, self._ridge, self._shows_progress)

    def solve(self, sums: NativeArray, mean_squares: np.ndarray) -> LevelSolution:
        """Solve for each column of `sums` (levels, columns), to a tolerance relative to `mean_squares` (columns,).

        The solution is on the device of `sums`, which is the host or the system's.
        """
        if self._is_on_gpu and isinstance(sums, np.ndarray):
            effects, residual, converged = self.solve(self._upload_array(sums), mean_squares)
            return LevelSolution(to_numpy(effects), to_numpy(residual), converged)
        eliminated_sums, other_sums = sums[: self.eliminated_count], sums[self.eliminated_count :]
        if self.orthogonalization:
            eliminated_sums = self.orthogonalization.transform @ eliminated_sums
        means = eliminated_sums * self._table.inverse_weight[:, None]
        if not self._other_keys:
            return LevelSolution(self._convert_to_effects(means), other_sums, True)
        rhs = other_sums - self._table.compute_sums(means)
        if self.is_factorized:
            root = self._factors[0]
            solution = LevelSolution(root @ (root.T @ rhs), self._xp.zeros_like(rhs), True)
        else:
            solution = self._solve_iteratively(rhs, self._upload_array(SQUARED_RESIDUAL_RTOL * mean_squares))
        eliminated_effects = self._convert_to_effects(means - self._table.compute_means(solution.effects))
        return solution._replace(effects=self._xp.vstack([eliminated_effects, solution.effects]))

    @cached_property
    def rank(self) -> int:
        """The rank of C. Without `is_factorized`, an upper bound from pairs of categories, which is exact for two."""
        eliminated_rank = int(np.count_nonzero(self.inverse_weight))
        if self._other_keys and self.is_factorized:
            return eliminated_rank + self._factors[0].shape[1]
        keys = [key for key in self._weights if key not in self._slope_keys]
        other_count = sum(np.count_nonzero(self._weights[key]) for key in self._other_keys)
        redundancies = (max(self._count_components(i, keys[j]) for i in keys[:j]) for j in range(1, len(keys)))
        return int(eliminated_rank + other_count - sum(redundancies))

    def compute_bases(self, level_indices: np.ndarray, term_count: int) -> tuple[Coefficients, Coefficients]:
        """Return an orthonormal basis of what the other categories add to the largest, and a basis of the null space.

        Both are functions of `term_count` terms, with the levels at `level_indices`. This requires `is_factorized`.
        """

        def to_functions(effects: NativeArray) -> Coefficients:
            coef = np.zeros((term_count, effects.shape[1]))
            if effects.shape[1]:
                eliminated_effects = self._convert_to_effects(self._table.compute_means(-effects))
                coef[level_indices[: self.eliminated_count]] = to_numpy(eliminated_effects)
                coef[level_indices[self.eliminated_count :]] = to_numpy(effects)
            return Coefficients(coef.T, np.zeros(effects.shape[1]))

        root, null_space = self._factors if self._other_keys else np.empty((2, 0, 0))
        return to_functions(root), to_functions(null_space)

    def sample_null_space(self) -> np.ndarray:
        """Return (levels, 2) random effects that sum to 0 in every row. Their non-zero elements are of order 1."""
        if not self._other_keys:
            return np.zeros((self.eliminated_count, 2))
        effects = self._upload_array(np.random.default_rng(0).standard_normal((len(self._diagonal), 2)))
        means = self._convert_to_effects(self._table.compute_means(effects))
        sums = self._xp.vstack([self._xp.zeros_like(means), self._multiply_complement(effects)])
        return to_numpy(self._xp.vstack([-means, effects]) - self.solve(sums, np.ones(2)).effects)

    @property
    def _xp(self) -> Any:
        """Not an attribute, because a result that holds the system is pickled."""
        return get_namespace(self._scales)

    def _upload_array(self, array: np.ndarray) -> NativeArray:
        return convert_like(array, self._scales)

    def _orthogonalize_slopes(self) -> Orthogonalization:
        from scipy.sparse import diags_array, hstack

        gram = hstack([self._stack_tables(key) for key in self._eliminated_keys], format="csr")
        ridge = np.resize(self._ridge, self.eliminated_count).astype(float)
        sizes = [len(self._weights[key]) for key in self._eliminated_keys]
        return Orthogonalization.from_gram(gram + diags_array(ridge), sizes)

    def _stack_tables(self, key: int) -> Table:
        """Return the products of the eliminated terms with those of the group `key`, as a SciPy CSR array."""
        from scipy.sparse import csr_array, vstack

        pairs = self._pair_weights
        tables = (pairs[row, key] if (row, key) in pairs else pairs[key, row].T for row in self._eliminated_keys)
        return vstack(list(map(csr_array, tables)), format="csr")

    def _convert_to_effects(self, means: NativeArray) -> NativeArray:
        """Convert coefficients of the functions of `orthogonalization`, if any, to those of the eliminated terms."""
        return self.orthogonalization.transform.T @ means if self.orthogonalization else means

    @cached_property
    def _table(self) -> CrossTabulation:
        if self.orthogonalization:
            tables = [self.orthogonalization.transform @ self._stack_tables(key) for key in self._other_keys]
        else:
            tables = [self._pair_weights[self._eliminated_keys[0], key] for key in self._other_keys]
        return CrossTabulation(list(map(to_fastest_format, tables)), self._upload_array(self.inverse_weight))

    @cached_property
    def _other_tables(self) -> dict[tuple[int, int], Table]:
        """The tables between the other categories, by their indices in `_other_keys`."""
        pairs = itertools.combinations(enumerate(self._other_keys), 2)
        return {(i, j): to_fastest_format(self._pair_weights[first, second]) for (i, first), (j, second) in pairs}

    @cached_property
    def _complement(self) -> Table:
        """The complement as a SciPy CSR array."""
        from scipy.sparse import block_array, csr_array, diags_array

        diagonal, indices = to_numpy(self._diagonal)[:, 0], range(len(self._other_keys))
        upper = {pair: csr_array(to_host(table)) for pair, table in self._other_tables.items()}
        upper |= {(i, i): diags_array(diagonal[levels]) for i, levels in enumerate(self._table.category_slices)}
        blocks = [[upper[i, j] if i <= j else upper[j, i].T for j in indices] for i in indices]
        return (block_array(blocks, format="csr") - self._table.compute_schur_term()).tocsr()

    @cached_property
    def _factors(self) -> tuple[NativeArray, NativeArray]:
        """R such that R @ R.T is a generalized inverse of the complement, and the complement's null space."""
        roots = self._xp.sqrt(self._scales)
        if self._is_on_gpu:
            identity = torch.eye(len(roots), dtype=roots.dtype, device=roots.device)
            complement = torch.hstack(
                [self._multiply_complement(part) for part in identity.split(GPU_COMPLEMENT_COLUMNS, 1)]
            )
        else:
            complement = self._complement.toarray()
        decomposition = decompose_psd(complement / roots / roots.T, atol=SCHUR_EIGENVALUE_ATOL)
        return decomposition.inverse_root / roots, decomposition.null_space / roots

    def _multiply_complement(self, effects: NativeArray) -> NativeArray:
        """Multiply by the complement without forming it."""
        product, slices = self._diagonal * effects - self._table.apply_schur_term(effects), self._table.category_slices
        for (i, j), table in self._other_tables.items():
            product[slices[i]] += table @ effects[slices[j]]
            product[slices[j]] += table.T @ effects[slices[i]]
        return product

    def _solve_iteratively(self, rhs: NativeArray, tolerance: NativeArray) -> LevelSolution:
        """Solve the complement for `rhs` (other levels, columns), to squared residual norms `tolerance` (columns,).

        A trial with a diagonal preconditioner, which suffices for well-mixed levels, precedes building a better one.
        A CPU skips the trial where forming the complement costs less than one iteration. Each restart solves the damped
        equations for the residual of the undamped ones.
        """
        effects, residual = self._xp.zeros_like(rhs), rhs
        if self._is_on_gpu or self._table.count_multiplications(sparse_only=True) > self._table.element_count:
            trial = self._run_cg(
                self._multiply_complement, lambda vectors: vectors / self._scales, rhs, tolerance, is_trial=True
            )
            if trial.converged:
                return trial
            effects, residual, _ = trial
        multiply, precondition = self._preconditioned_operators
        damping = DAMPING * self._scales
        for _ in range(MAX_RESTARTS):
            step = self._run_cg(
                lambda vectors: multiply(vectors) + damping * vectors, precondition, residual, tolerance / 4
            )
            effects += step.effects
            residual = rhs - multiply(effects)
            if (converged := bool((self._compute_squared_norms(residual) <= tolerance).all())) or not step.converged:
                break
        return LevelSolution(effects, residual, converged)

    @cached_property
    def _preconditioned_operators(self) -> tuple[Operator, Operator]:
        """The cheaper form of the product with the complement, and a preconditioner with one block per category."""
        table, damping = self._table, DAMPING * self._scales
        if table.count_multiplications() > MAX_COMPLEMENT_MULTIPLICATIONS:
            diagonal = self._diagonal - table.compute_schur_diagonal() + damping
            return self._multiply_complement, lambda residual: residual / diagonal
        complement, slices = self._complement, table.category_slices
        solvers = [_make_banded_solver(complement[levels, levels], damping[levels]) for levels in slices]

        def precondition(residual: NativeArray) -> NativeArray:
            return self._xp.vstack([solve(residual[levels]) for solve, levels in zip(solvers, slices, strict=True)])

        element_count = table.element_count + sum(map(count_elements, self._other_tables.values()))
        if complement.nnz >= 2 * element_count + len(damping):
            return self._multiply_complement, precondition
        if self._is_on_gpu:
            arrays = complement.data, complement.indices, complement.indptr
            complement = SparseMatrix.from_arrays(*arrays, len(damping), damping.device)
        return complement.__matmul__, precondition

    def _run_cg(
        self,
        multiply: Operator,
        precondition: Operator,
        rhs: NativeArray,
        tolerance: NativeArray,
        is_trial: bool = False,
    ) -> LevelSolution:
        """Solve multiply(effects) = `rhs` (other levels, columns), to squared residual norms `tolerance` (columns,).

        With `is_trial`, stop as soon as an unconverged column converges more slowly than `MAX_TRIAL_RATE`.
        """
        initial_norms = self._compute_squared_norms(rhs)
        max_rate = MAX_GPU_TRIAL_RATE if self._is_on_gpu else MAX_TRIAL_RATE

        def find_unconverged(residual: Tensor, iteration: int) -> Tensor:
            norms = self._compute_squared_norms(to_native(residual).T)
            unconverged = norms > tolerance
            if is_trial and iteration >= TRIAL_ITERATIONS:
                unconverged &= ((norms <= initial_norms * max_rate**iteration) | ~unconverged).all()
            return to_tensor(unconverged)

        result = solve_cg(
            wrap_column_operator(multiply),
            to_tensor(rhs).contiguous().T,
            wrap_column_operator(precondition),
            track_progress(iter(range(MAX_ITERATIONS)), "solving levels", self._shows_progress),
            find_unconverged,
        )
        effects, residual = to_native(result.solution).T, to_native(result.residual).T
        return LevelSolution(effects, residual, bool((self._compute_squared_norms(residual) <= tolerance).all()))

    def _compute_squared_norms(self, residual: NativeArray) -> NativeArray:
        """Return (columns,) sums of squares of `residual` (other levels, columns), each over its level's weight."""
        return self._xp.einsum("ij,ij->j", residual, residual / self._scales)

    def _count_components(self, first_key: int, second_key: int) -> int:
        """Count the connected components of the graph in which rows link the non-empty levels of two categories."""
        from scipy.sparse import csr_array

        table = self._pair_weights[first_key, second_key]
        height, width = table.shape
        empty_rows, empty_columns = (np.count_nonzero(self._weights[key] == 0) for key in (first_key, second_key))
        # If the leading rows of the table connect all its columns, the other rows can only join that component.
        leading_count = 1 + CONNECTING_PAIRS_PER_LEVEL * width * height // max(1, count_elements(table))
        leading = csr_array(to_host(table[:leading_count]))
        if find_components(leading)[0] - np.count_nonzero(np.diff(leading.indptr) == 0) - empty_columns == 1:
            return 1
        return int(find_components(table)[0] - empty_rows - empty_columns)


def find_components(table: Table) -> tuple[int, np.ndarray]:
    """Return the component count, and the component of each row and then each column. Elements are edges."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    (height, width), table = table.shape, csr_array(to_host(table))
    indptr = np.pad(table.indptr, (0, width), mode="edge")
    graph = csr_array((table.data, table.indices + height, indptr), (height + width, height + width))
    return connected_components(graph, directed=False)


def _make_banded_solver(matrix: Table, damping: NativeArray) -> Operator:
    """Invert the SciPy `matrix` + diag(`damping`) if reordering makes it a narrow band, and else only its diagonal.

    The operator takes arrays on the device of the column `damping`.
    """
    from scipy.linalg import cho_solve_banded, cholesky_banded
    from scipy.sparse import tril
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    lower = tril(matrix[order][:, order])
    bandwidth = 1 + int((lower.row - lower.col).max(initial=0))
    if len(order) * bandwidth**2 > MAX_BAND_MULTIPLICATIONS or len(order) * bandwidth > MAX_BAND_ELEMENTS:
        diagonal = convert_like(matrix.diagonal()[:, None], damping) + damping
        return lambda residual: residual / diagonal
    band = np.zeros((bandwidth, len(order)))
    band[lower.row - lower.col, lower.col] = lower.data
    band[0] += to_numpy(damping)[order, 0]
    factor, inverse_order = cholesky_banded(band, lower=True), np.argsort(order)

    def solve_band(residual: NativeArray) -> NativeArray:
        solution = cho_solve_banded((factor, True), to_numpy(residual)[order], check_finite=False)
        return convert_like(solution[inverse_order], residual)

    return solve_band
