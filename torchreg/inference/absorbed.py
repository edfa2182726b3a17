"""How absorbed categories change the small-sample factors of sandwich covariances, following fixest's defaults.

A singleton row, which is the only row of its level, is fitted exactly and is not counted. Nor are the levels of a
category that is nested in the clusters, because clustering already accounts for their estimation.

A category's `key` is its index in `Design.sparse`.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.inference.clusters import Clustering
from torchreg.inference.label_sums import reduce_labeled
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_tensor
from torchreg.linalg.group_sums import sum_by_group
from torchreg.objective.objective import Objective
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares

MAX_SINGLETON_PASSES = 30  # removing singletons can create new ones, but rarely for many passes


@dataclass(frozen=True)
class AbsorbedCorrection:
    rows: Rows
    fit: DemeanedLeastSquares
    keys: list[int]  # of the categories that count as absorbed
    singleton_masks: dict[int, Tensor]  # by category key: marks the levels of the singleton rows, if there are any
    counted_row_count: int
    singleton_count: int = 0

    @classmethod
    def from_fit(
        cls, objective: Objective, fit: DemeanedLeastSquares, keys: list[int], row_count: int
    ) -> "AbsorbedCorrection":
        """Detect the singletons among the `row_count` rows with a positive weight."""
        rows = objective.rows.with_block_size_hint(result_bytes=8 * objective.terms.term_count)
        masks: dict[int, Tensor] = {}  # grows in place with each pass
        correction = cls(rows, fit, keys, masks, row_count)
        frequencies = (objective.moments.arrays.x_mean[part] for part in fit.plan.term_slices.values())
        has_row_frequencies = rows.store.weight is None and not fit.plan.slope_keys
        if has_row_frequencies and not any(((part * row_count).round() == 1).any() for part in frequencies):
            return correction
        for _ in range(MAX_SINGLETON_PASSES):
            level_sizes = rows.reduce(correction._count_rows_by_level)
            counted = int(level_sizes[0].sum())
            correction = replace(correction, counted_row_count=counted, singleton_count=row_count - counted)
            pairs = zip(keys, level_sizes, strict=True)
            if not (new_masks := {key: mask for key, sizes in pairs if (mask := sizes == 1).any()}):
                break
            masks |= {key: mask | masks.get(key, False) for key, mask in new_masks.items()}
        return correction

    def find_counted_rows(self, block: Block) -> Tensor:
        """Mark the rows that have a positive weight and are not singletons."""
        mask = block.y.new_ones(len(block.y), dtype=torch.bool) if block.weight is None else block.weight > 0
        for key, singleton_mask in self.singleton_masks.items():
            mask &= ~singleton_mask.index_select(0, self._get_codes(block, key))
        return mask

    def compute_nested_rank(self, clusterings: list[Clustering], cluster_counts: list[int]) -> int:
        """Return the degrees of freedom, beyond a constant, of the categories nested in any of `clusterings`."""
        nested_keys = [
            key
            for key in self.keys
            if any(
                self.fit.plan.codings[key].level_count >= cluster_count and self._is_nested(key, clustering)
                for clustering, cluster_count in zip(clusterings, cluster_counts, strict=True)
            )
        ]
        if not nested_keys:
            return 0
        singleton_levels = sum(int(mask.sum()) for key, mask in self.singleton_masks.items() if key in nested_keys)
        return self.fit.compute_rank(nested_keys) - 1 - min(singleton_levels, self.singleton_count)

    def _get_codes(self, block: Block, key: int) -> Tensor:
        assert block.codes is not None
        return block.codes[:, self.fit.plan.codings[key].category]

    def _count_rows_by_level(self, block: Block) -> list[Tensor]:
        """Return, for each absorbed category, the number of counted rows in each level: (levels,)."""
        counted, plan = self.find_counted_rows(block).double(), self.fit.plan
        codes = {key: self._get_codes(block, key).long() for key in self.keys}
        return [sum_by_group(counted[None], codes[key], plan.codings[key].level_count)[0] for key in self.keys]

    def _is_nested(self, key: int, clustering: Clustering) -> bool:
        """Whether the counted rows of each level of category `key` share one cluster."""
        category_index, level_count, _ = self.fit.plan.codings[key]
        if category_index == clustering.category_index:
            return True

        def check_block(block: Block, clusters: Tensor) -> _Nesting:
            codes = self._get_codes(block, key).long()
            if self.singleton_masks or block.weight is not None:  # the other rows form one more level and cluster
                mask = self.find_counted_rows(block)
                codes, clusters = codes.where(mask, level_count), clusters.where(mask, -1)
            level_clusters = to_native(codes.new_full((level_count + 1,), -1, dtype=torch.int32))
            level_clusters[to_native(codes)] = labels = to_native(clusters.int())  # any one row of each level wins
            return _Nesting(level_clusters, (level_clusters[to_native(codes)] == labels).all()[None])

        rows = self.rows.with_block_size_hint(result_bytes=32 * level_count)
        return bool(reduce_labeled(rows, clustering.get_labels, check_block).is_nested)


@dataclass(frozen=True)
class _Nesting:
    level_clusters: NativeArray  # each level's cluster, or -1 if no row had the level so far
    is_nested: NativeArray  # (1,): whether each level lies within one cluster so far

    def __add__(self, other: "_Nesting") -> "_Nesting":
        left, right, xp = self.level_clusters, other.level_clusters, get_namespace(self.level_clusters)
        agrees = ((left == right) | (xp.minimum(left, right) < 0)).all()
        return _Nesting(xp.maximum(left, right), self.is_nested & other.is_nested & agrees)

    def to(self, device: torch.device) -> "_Nesting":
        return _Nesting(*(to_native(to_tensor(array).to(device)) for array in (self.level_clusters, self.is_nested)))
