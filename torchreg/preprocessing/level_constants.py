"""Impute an input that is constant within each level of a category with exactly that constant.

A regression would miss it slightly. The input would then vary within levels, and a fit would estimate its coefficient,
which the data cannot identify, from the imputation errors.
"""

import numpy as np
import torch
from torch import Tensor

from torchreg.model.imputation import Imputer

MIN_REPEATED_VALUES = 10  # observed values beyond the first of each level, all of which must equal that first one


def find_level_constants(x: Tensor, codes: Tensor, level_counts: list[int]) -> dict[int, list[int]]:
    """Map category indices to the inputs that have a NaN in the sample `x`, and are constant within each level.

    An input belongs to the category with the fewest levels for which that holds.
    """
    columns = np.flatnonzero(x.isnan().any(0).numpy(force=True))
    constants = {}
    for category in np.argsort(level_counts).tolist():
        level_codes = codes[:, category].numpy(force=True)
        order = level_codes.argsort()
        values = x.numpy(force=True)[np.ix_(order, columns)]
        starts = np.unique(level_codes[order], return_index=True)[1]
        ranges = np.fmax.reduceat(values, starts) - np.fmin.reduceat(values, starts)
        repeated_counts = (~np.isnan(values)).sum(0) - (~np.isnan(ranges)).sum(0)
        if (is_constant := ~(ranges > 0).any(0) & (repeated_counts >= MIN_REPEATED_VALUES)).any():
            constants[category], columns = columns[is_constant].tolist(), columns[~is_constant]
    return constants


def set_level_constants(imputer: Imputer, category: int, columns: list[int], offsets: np.ndarray) -> None:
    """Make `imputer` predict the inputs `columns` as its mean plus their `offsets` (levels, columns) in `category`."""
    effects, precision, mean = imputer.level_effects, imputer.precision, imputer.mean
    assert effects is not None
    assert precision is not None
    assert mean is not None
    level_offsets = effects.new_tensor(offsets)
    start = int(imputer.category_offsets[category])
    indices = imputer.effect_indices[start : start + len(offsets)]
    level_effects = effects[indices]
    level_effects[:, columns] = level_offsets / imputer.scale[columns]
    effects[:, columns] = 0
    imputer.level_effects = torch.cat([effects, level_effects])
    imputer.effect_variances = torch.cat([imputer.effect_variances, imputer.effect_variances[indices]])
    indices.copy_(len(effects) + torch.arange(len(indices), device=indices.device))

    diagonal = precision[columns, columns]
    precision[columns], precision[:, columns] = 0, 0
    precision[columns, columns] = diagonal
    imputer.lower_bound[columns] = imputer.lower_bound[columns].minimum(mean[columns] + level_offsets.amin(0))
    imputer.upper_bound[columns] = imputer.upper_bound[columns].maximum(mean[columns] + level_offsets.amax(0))
