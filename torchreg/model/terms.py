"""The layer that maps inputs to terms, which are the columns of the design matrix, and its two basic term groups."""

import copy
import itertools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import SparseMatrix
from torchreg.errors import InputError
from torchreg.model.design import Design, OneHot, SparseColumns
from torchreg.model.layer import Layer, alias_buffer
from torchreg.model.level_regression import LevelRegression
from torchreg.model.params import Coefficients
from torchreg.model.polynomial import PolynomialFeatures

type Levels = dict[str, list[str]]  # each category's level names, by its name


class Coding(NamedTuple):
    """How a term group encodes one category. It is saved as a list in this order."""

    category: int  # its column in `codes`
    level_count: int
    reference: int | None  # the level that has no term, because another term spans it

    @property
    def term_count(self) -> int:
        return self.level_count - (self.reference is not None)

    @property
    def encoded_levels(self) -> list[int]:
        return [level for level in range(self.level_count) if level != self.reference]


class TermGroup(Layer):
    """Consecutive terms that one transform computes."""

    kind: ClassVar[str]  # identifies the subclass in a saved config
    term_count: int
    degree = 1
    is_sparse = False
    is_shift = False  # its terms are the first `term_count` inputs, minus `center` if that is not None
    is_nonlinear = False  # it has a spline or a power
    is_absorbed = False  # its coefficients are neither penalized nor reported
    regression: LevelRegression  # only in a sparse group

    @property
    def needs_codes(self) -> bool:
        return self.is_sparse

    @property
    def sole_coding(self) -> Coding | None:
        """The coding of the category whose levels are this group's terms. None if there are none or several."""
        return None

    def forward(self, x: Tensor, codes: Any) -> Tensor | OneHot:
        """Compute the terms from float64 `x` (rows, inputs) and `codes` (rows, categories), which may be None."""
        raise NotImplementedError

    def get_names(self, input_names: list[str], levels: Levels) -> list[str]:
        raise NotImplementedError

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        """Return, for each term, the names of the data columns that it depends on."""
        raise NotImplementedError


class Numeric(TermGroup):
    """All numeric inputs: their logarithms if `logarithm`, minus `center` if it is set, expanded to `degree`."""

    CONFIG_KEYS: ClassVar = {
        "input_count": "inputs",
        "degree": "degree",
        "interaction_only": "interaction_only",
        "logarithm": "logarithm",
        "two_valued": "two_valued",
    }
    kind = "numeric"
    center: Tensor | None

    def __init__(
        self,
        input_count: int,
        degree: int = 1,
        interaction_only: bool = False,
        logarithm: bool = False,
        two_valued: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.input_count = input_count
        self.degree = degree
        self.interaction_only = interaction_only
        self.logarithm = logarithm
        self.two_valued = list(two_valued)
        self.polynomial = PolynomialFeatures(input_count, degree, interaction_only, two_valued) if degree > 1 else None
        self.term_count = input_count if self.polynomial is None else len(self.polynomial.terms)
        self.is_shift = degree == 1 and not logarithm
        self.is_nonlinear = degree > 1 and not interaction_only
        self.register_buffer("center", None)

    @property
    def log_input_indices(self) -> range:
        return range(self.input_count if self.logarithm else 0)

    def with_degree(self, degree: int) -> "Numeric":
        """Return a group with the same center. For a lower `degree`, its terms are a prefix of this group's."""
        group = Numeric(self.input_count, degree, self.interaction_only, self.logarithm, self.two_valued)
        group.center = self.center
        return group

    def forward(self, x: Tensor, codes: Any = None) -> Tensor:
        x = x.log() if self.logarithm else x
        x = x if self.center is None else x - self.center
        return x if self.polynomial is None else self.polynomial(x)

    def get_names(self, input_names: list[str], levels: Levels) -> list[str]:
        names = [f"log({name})" for name in input_names] if self.logarithm else input_names
        return names if self.polynomial is None else self.polynomial.get_names(names)

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        if self.polynomial is None:
            return [{name} for name in input_names]
        return [{input_names[index] for index in term} for term in self.polynomial.terms]


class Indicators(TermGroup):
    """One term per level of a category. An unpenalized fit reports them relative to `reference_level`."""

    CONFIG_KEYS: ClassVar = {
        "category_index": "category",
        "term_count": "levels",
        "reference_level": "reference",
        "is_absorbed": "absorbed",
    }
    kind = "indicators"
    is_sparse = True
    level_frequencies: Tensor = alias_buffer("shares")  # (levels,), relative, in the training rows

    def __init__(
        self, category_index: int, term_count: int, reference_level: int = 0, is_absorbed: bool = False
    ) -> None:
        super().__init__()
        self.category_index = category_index
        self.term_count = term_count
        self.reference_level = reference_level
        self.is_absorbed = is_absorbed
        self.register_buffer("shares", torch.zeros(term_count, dtype=torch.float64))
        self.regression = LevelRegression()

    @property
    def sole_coding(self) -> Coding:
        return Coding(self.category_index, self.term_count, None)

    def forward(self, x: Tensor, codes: Any) -> OneHot:
        return OneHot(codes[:, self.category_index].long(), self.level_frequencies.double())

    def get_names(self, input_names: list[str], levels: Levels) -> list[str]:
        name, level_names = list(levels.items())[self.category_index]
        return [f"{name}[{level}]" for level in level_names]

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        return [{list(levels)[self.category_index]}] * self.term_count


class Terms(Layer):
    """Maps `input_count` numeric inputs and the categories' codes to a `Design`. Dense `groups` must come first."""

    # A formula's centered product equals the raw product plus lower-order terms, which may be in any group. This COO
    # matrix has a row for each term, and a column for each lower-order term, with the constant last.
    expansion_indices: Tensor | None = alias_buffer("lower_places")  # (2, entries)
    expansion_values: Tensor = alias_buffer("lower_weights")
    # (1 + terms,), intercept first: marks the raw coefficients that the training rows do not determine, if any.
    unidentified: Tensor | None
    OPTIONAL_BUFFERS = ("unidentified",)

    def __init__(self, input_count: int, groups: Sequence[TermGroup]) -> None:
        super().__init__()
        self.input_count = input_count
        self.groups = list(groups)
        for index, group in enumerate(groups):
            self.add_module(str(index), group)
        edges = list(itertools.accumulate((group.term_count for group in groups), initial=0))
        self.term_count = edges[-1]
        self.group_slices = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.dense_term_count = sum(group.term_count for group in groups if not group.is_sparse)
        # Whether the terms are just the inputs, minus `center`.
        self.is_shift = len(groups) == 1 and groups[0].is_shift and self.term_count == input_count
        self._buffers.update(dict.fromkeys(("lower_places", "lower_weights", "unidentified")))

    @classmethod
    def from_numeric(cls, numeric: Numeric, level_counts: Sequence[int] = ()) -> "Terms":
        """Combine `numeric` with the indicators of one category per entry of `level_counts`."""
        indicators = (Indicators(index, count) for index, count in enumerate(level_counts))
        return cls(numeric.input_count, [numeric, *indicators])

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Terms":
        from torchreg.model.products import Interaction, Products  # that module imports this one

        classes: dict[str, type[TermGroup]] = {
            type_.kind: type_ for type_ in (Numeric, Indicators, Products, Interaction)
        }
        groups = [classes[group["kind"]].from_config(group["config"]) for group in config["groups"]]
        return cls(config["inputs"], groups)

    def to_config(self) -> dict[str, Any]:
        groups = [{"kind": group.kind, "config": group.to_config()} for group in self.groups]
        return {"inputs": self.input_count, "groups": groups}

    @property
    def needs_codes(self) -> bool:
        return any(group.needs_codes for group in self.groups)

    @property
    def numeric(self) -> Numeric | None:
        """The group that `--degree` and `--curve` configure. A formula has none."""
        return self.groups[0] if isinstance(self.groups[0], Numeric) else None

    @property
    def degree(self) -> int:
        return max(group.degree for group in self.groups)

    @property
    def is_identity(self) -> bool:
        return self.is_shift and self.center is None

    @property
    def center(self) -> Any:
        """The (inputs,) tensor that is subtracted, or None. Requires `is_shift`."""
        return self.groups[0].center

    @property
    def categories(self) -> list[tuple[Indicators, slice]]:
        """Each category's main effect, with its slice of the terms."""
        pairs = zip(self.groups, self.group_slices, strict=True)
        return [(group, term_slice) for group, term_slice in pairs if isinstance(group, Indicators)]

    @property
    def absorbed_mask(self) -> np.ndarray:
        """A new (terms,) array that is true for the terms of the groups with `is_absorbed`."""
        return np.array([group.is_absorbed for group in self.groups]).repeat(
            [group.term_count for group in self.groups]
        )

    def forward(self, x: Tensor | SparseMatrix, codes: Any = None, regresses_levels: bool = True) -> Design:
        """Compute the terms of `x` (rows, inputs) and level indices `codes` (rows, categories), which may be None.

        Without `regresses_levels`, an unseen level takes the average effect, and a GPU does not synchronize.
        """
        if isinstance(x, SparseMatrix):
            return Design(x.values.new_empty((x.shape[0], 0)), (SparseColumns(x),))
        if codes is None and self.needs_codes:
            raise InputError("This model has categories. Pass their codes too: model(*result.encode(data)).")
        x = x.double()  # before centering, because float32 cannot represent a timestamp exactly
        parts = [group(x, codes) for group in self.groups if not group.is_sparse] or [x[:, :0]]
        dense = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        sparse = tuple(
            group.regression.forward(group(x, codes), dense, codes) if regresses_levels else group(x, codes)
            for group in self.groups
            if group.is_sparse
        )
        return Design(dense, sparse)

    def with_degree(self, degree: int) -> "Terms":
        """Return the subset of these terms that a lower `--degree` has. Requires `numeric`."""
        assert self.numeric is not None
        numeric, categories = self.numeric.with_degree(degree), copy.deepcopy(self.groups[1:])
        for group in categories:
            group.regression.limit_covariates(numeric.term_count)
        return Terms(self.input_count, [numeric, *categories])

    def get_log_mask(self, device: torch.device) -> Tensor | None:
        """Return the (inputs,) mask of the inputs whose logarithm a term takes, or None if there are none."""
        indices = {index for layer in self.modules() for index in getattr(layer, "log_input_indices", ())}
        return torch.tensor([index in indices for index in range(self.input_count)], device=device) if indices else None

    def get_names(self, input_names: list[str], levels: Levels, include_absorbed: bool = True) -> list[str]:
        """Return distinct term names. If a column such as "a*b" collides with a term, all such columns are quoted."""
        groups = [group for group in self.groups if include_absorbed or not group.is_absorbed]
        names = [name for group in groups for name in group.get_names(input_names, levels)]
        if names == input_names or len(set(names)) == len(names):
            return names
        quoted = {name: repr(name) if set(name) & set("*^[]()'\"") else name for name in (*input_names, *levels)}
        input_names = [quoted[name] for name in input_names]
        levels = {quoted[name]: level_names for name, level_names in levels.items()}
        return [name for group in groups for name in group.get_names(input_names, levels)]

    def get_names_by_index(self, input_names: list[str], levels: Levels) -> dict[int, str]:
        """Map the index of each term that is not absorbed to its name."""
        names = self.get_names(input_names, levels, include_absorbed=False)
        return dict(zip(np.flatnonzero(~self.absorbed_mask).tolist(), names, strict=True))

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        """Return, for each term, the names of the data columns that it depends on."""
        return [columns for group in self.groups for columns in group.get_source_columns(input_names, levels)]

    def get_source_columns_by_name(self, input_names: list[str], levels: Levels) -> dict[str, set[str]]:
        """Map the name of each term that is not absorbed to its source columns."""
        columns = self.get_source_columns(input_names, levels)
        return {name: columns[index] for index, name in self.get_names_by_index(input_names, levels).items()}

    def find_terms_using_only(self, columns: Collection[str], input_names: list[str], levels: Levels) -> np.ndarray:
        """Return the mask of the terms whose source columns are all in `columns`."""
        return np.array([sources.issubset(columns) for sources in self.get_source_columns(input_names, levels)], bool)

    def set_lower_terms(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        """Set the entries of the matrix that expands centered products (see `expansion_indices`)."""
        self.expansion_indices = torch.from_numpy(np.array([rows, columns]))
        self.expansion_values = torch.from_numpy(values)

    def uncenter(self, functions: Coefficients, reverse: bool = False) -> Coefficients:
        """Convert coefficients of the centered terms that `forward` computes to those of the raw terms, or back.

        If no term is centered, the result is `functions` itself.
        """
        if self.expansion_indices is not None:
            return self._expand_centered_products(functions, reverse)
        if (numeric := self.numeric) is None or numeric.center is None:
            return functions
        center = numeric.center.double().numpy(force=True) * (-1 if reverse else 1)
        coef, level_coef = functions.coef[:, : numeric.term_count], functions.coef[:, numeric.term_count :]
        if numeric.polynomial is None:
            return Coefficients(functions.coef, functions.intercept - coef @ center)
        coef, constant = numeric.polynomial.uncenter(coef, center)
        return Coefficients(
            np.hstack([coef, level_coef]) if len(self.groups) > 1 else coef, functions.intercept + constant
        )

    def get_reference_indices(self, intercept: bool) -> list[int]:
        """Return the term index of each reference level. Without an intercept, the first category has none."""
        categories = self.categories if intercept else self.categories[1:]
        return [term_slice.start + group.reference_level for group, term_slice in categories]

    def rebase_to_references(self, functions: Coefficients, intercept: bool) -> Coefficients:
        """Express the same functions with a coefficient of 0 for every reference level."""
        coef, constant = functions.coef.copy(), functions.intercept.copy()
        for group, term_slice in self.categories if intercept else self.categories[1:]:
            reference_coef = functions.coef[:, term_slice.start + group.reference_level]
            coef[:, term_slice] -= reference_coef[:, None]
            if intercept:
                constant += reference_coef
            else:
                coef[:, self.categories[0][1]] += reference_coef[:, None]
        return Coefficients(coef, constant)

    def _expand_centered_products(self, functions: Coefficients, reverse: bool) -> Coefficients:
        from scipy.sparse import csr_array

        assert self.expansion_indices is not None
        values, indices = self.expansion_values.numpy(force=True), self.expansion_indices.numpy(force=True)
        columns, indices = np.unique(indices, return_inverse=True)  # absorbed levels are not among them
        expansion = csr_array((-values if reverse else values, tuple(indices.reshape(2, -1))), (len(columns),) * 2)
        total = np.column_stack(functions)
        summand = total[:, columns]
        for _ in range(self.degree if reverse else 1):  # the inverse is a Neumann series, and `expansion` is nilpotent
            summand = summand @ expansion
            total[:, columns] += summand
        return Coefficients(total[:, :-1], total[:, -1])
