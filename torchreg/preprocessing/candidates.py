"""Which degrees and curves a job can try, given its data."""

import math

import numpy as np
from torch import Tensor

from torchreg.config.validation import CURVES
from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_block
from torchreg.io.dataset import Dataset
from torchreg.model.polynomial import count_terms

# Limits of --degree auto
MAX_DEGREE = 10
MAX_SEARCH_TERMS = 1000
MAX_SEARCH_MULTIPLY_ADDS = 1e11  # in the pass for the highest degree, which then takes seconds
MAX_TERMS_PER_ROW = 0.6  # without a penalty


def choose_max_degree(
    input_count: int, row_count: int, interaction_only: bool, is_penalized: bool
) -> tuple[int, list[str]]:
    """Return the highest degree for --degree auto, and a warning if degree 2 already has too many terms."""
    term_counts = [count_terms(input_count, degree, interaction_only) for degree in range(MAX_DEGREE + 1)]
    limit = min(MAX_SEARCH_TERMS, max(term_counts[2], math.sqrt(MAX_SEARCH_MULTIPLY_ADDS / row_count)))
    if not is_penalized:
        limit = min(limit, MAX_TERMS_PER_ROW * row_count)
    if term_counts[2] > max(term_counts[1], limit):
        return 1, [f"Only degree 1 was tried: 2 has {term_counts[2]:,} terms, and the budget is {limit:,.0f}."]
    degrees = [degree for degree in range(2, MAX_DEGREE + 1) if term_counts[degree - 1] < term_counts[degree] <= limit]
    return max(degrees, default=1), []


def list_curves(dataset: Dataset, curve: str) -> list[str]:
    """Return `[curve]`, or for "auto" the curves whose domain and range contain the data."""
    if curve != "auto":
        return [curve]

    def count_signs(block: Block) -> np.ndarray:
        has_nonpositive_input = not isinstance(block.x, Tensor) or bool((block.x <= 0).any())
        return np.array([has_nonpositive_input, float((block.y > 0).sum()), float((block.y < 0).sum())])

    counts = [rows.reduce(count_signs) for rows in (dataset.train, dataset.validation) if rows]
    has_nonpositive_input, positive_count, negative_count = np.sum(counts, axis=0)
    # Noise may carry a curve's low tail across zero, so a minority of the targets may have the other sign.
    has_one_sign = min(positive_count, negative_count) < 0.4 * (positive_count + negative_count)
    has_logarithms = bool(dataset.schema.numeric_names) and not (has_nonpositive_input or dataset.formula)
    is_allowed = {"linear": True, "logarithmic": has_logarithms}
    return [name for name in CURVES if is_allowed.get(name, has_one_sign)]


def find_binary_inputs(rows: Rows) -> list[int]:
    """Return the indices of the numeric inputs with exactly two distinct values, whose powers are redundant."""

    def collect_values(block: Block, indices: list[int]) -> list[frozenset]:
        assert isinstance(block.x, Tensor)
        columns = block.x[:, indices].double().numpy(force=True).T
        return [frozenset(np.unique(column[~np.isnan(column)])[:3].tolist()) for column in columns]

    sample = sample_block(rows, 100)  # rules out most inputs without a pass
    sample_values = collect_values(sample, list(range(sample.x.shape[1])))
    if not (candidates := [index for index, values in enumerate(sample_values) if len(values) <= 2]):
        return []
    all_values = rows.reduce(lambda block: collect_values(block, candidates))
    return [index for index, values in zip(candidates, all_values, strict=True) if len(values) == 2]
