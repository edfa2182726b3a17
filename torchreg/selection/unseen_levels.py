"""Scores a fold whose training rows lack levels of a nested category, as `predict` would treat those levels."""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.model.terms import Terms
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective

MIN_UNSEEN_FRACTION = 0.05  # of the held-out weight. Below it, a fold is scored from its moments, without a pass


def needs_level_regressions(terms: Terms, train: Moments, held_out: Moments) -> bool:
    """Whether `MIN_UNSEEN_FRACTION` of `held_out` has a level that `train` lacks, in a category with a regression."""
    return any(
        held_out.x_mean[levels] @ (train.x_mean[levels] == 0).double() >= MIN_UNSEEN_FRACTION
        for group, levels in terms.categories
        if group.regression.predictors is not None
    )


def restrict_to_seen_levels(objective: Objective) -> Objective:
    """Return `objective` with a copy of its terms, in which each level whose indicator has a mean of 0 is unseen."""
    terms, term_means = copy.deepcopy(objective.terms), objective.moments.x_mean
    seen_masks = {group.category_index: term_means[levels] > 0 for group, levels in terms.categories}
    for group in terms.groups:
        if (coding := group.sole_coding) and coding.category in seen_masks:
            is_seen = seen_masks[coding.category][coding.encoded_levels].double()
            frequencies = group.get_buffer("shares")
            frequencies.copy_(frequencies * is_seen / (1 - frequencies @ (1 - is_seen)))
            if (regression := group.regression).predictors is not None:
                regression.set_cell_weights(
                    regression.cell_weights * pad(is_seen, (0, 1), value=1)[regression.cell_levels]
                )

    def mask_codes(_: Terms, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        codes = inputs[1].to(torch.long, copy=True)
        for category, is_seen in seen_masks.items():
            codes[:, category] = torch.where(is_seen[codes[:, category]], codes[:, category], -1)
        return inputs[0], codes

    terms.register_forward_pre_hook(mask_codes)
    return replace(objective, terms=terms)
