"""Every option, declared once. A field's name is its flag, its Python keyword and its key in a saved options.yaml."""

# ruff: noqa: RUF009  (`_declare` returns a `field`)
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from torchreg.config.validation import (
    BOOLEAN,
    BOOLEAN_OR_NAME_LIST,
    CURVES,
    DEGREE,
    ENCODING,
    FOLD_COUNT,
    FRACTION,
    FRACTION_OR_PATH,
    LOSS_NAMES,
    NAME_LIST,
    NON_NEGATIVE_INTEGER,
    NONZERO_NUMBER,
    PENALTY,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    SCHEDULES,
    SEPARATOR,
    TEXT,
    OptionType,
    format_flag,
    make_choice_type,
    parse_option,
)
from torchreg.errors import InputError, convert_flags_to_keywords, suggest_name
from torchreg.formula.parser import parse_formula

COVARIANCES = ("auto", "classical", "robust", "hc1", "cluster", "hac", "none")
SPLITS = ("random", "ordered", "permuted")  # permuted has the random folds of formats 1 and 2
MISSING_POLICIES = ("auto", "fill", "drop", "error")
IN_MEMORY_PLACEHOLDER = "<in memory>"  # the value of an option whose data was passed as a Python object
READER_OPTIONS = ("separator", "decimal", "encoding", "header_row", "sheet", "date_format")
_ALPHA_HINT = " The penalties are l1 and l2, and the learning rate is lr."
_SGD_OPTIONS = ("schedule", "lr", "batch_size", "epochs", "tol", "patience", "precondition")

type Names = tuple[str, ...]
type PenaltyOption = float | dict[str, float] | tuple[float, ...] | Literal["auto"]


def _is_nonzero(penalty: PenaltyOption | None) -> bool:
    return any(penalty.values() if isinstance(penalty, dict) else penalty if isinstance(penalty, tuple) else [penalty])


def _declare(default: Any, option_type: OptionType, help: str, section: str | None = None) -> Any:
    """Declare an option. `section` starts a new section of --help."""
    return field(default=default, metadata={"type": option_type, "help": help, "section": section})


@dataclass(frozen=True)
class Options:
    data: str | None = _declare(None, TEXT, "a file, directory or glob; demo data if omitted", "data")
    target: str | None = _declare(None, TEXT, "the column to predict, or a .npy file of targets")
    targets: Names = _declare((), NAME_LIST, "several columns to predict at once")
    formula: str | None = _declare(None, TEXT, "the model in R's notation, such as 'log(y) ~ a*b + I(c^2) | firm'")
    features: Names = _declare((), NAME_LIST, "the input columns; all remaining columns if omitted")
    exclude: Names = _declare((), NAME_LIST, "columns to ignore")
    categorical: Names = _declare((), NAME_LIST, "additional columns to treat as categorical")
    weight: str | None = _declare(None, TEXT, "a column, or a .npy file, of row weights")
    missing: str = _declare("auto", make_choice_type(*MISSING_POLICIES), "how to handle missing cells")
    na_values: Names = _declare((), NAME_LIST, "additional missing-value markers, such as -200")

    separator: str | None = _declare(None, SEPARATOR, "the field separator", "ambiguous files")
    decimal: str | None = _declare(None, OptionType("'.' or ','", choices=(".", ",")), "the decimal mark")
    encoding: str | None = _declare(None, ENCODING, "the text encoding")
    header_row: int | None = _declare(None, NON_NEGATIVE_INTEGER, "the header's row number, from 1; 0 for no header")
    sheet: str | None = _declare(None, TEXT, "the name of a workbook's sheet")
    date_format: str | None = _declare(None, TEXT, "the date format, such as %d/%m/%Y; none keeps 20141013 a number")

    validation: float | str = _declare(0.2, FRACTION_OR_PATH, "the held-out fraction, 0, or a file", "validation")
    split: str = _declare("random", make_choice_type(*SPLITS), "ordered validates on later rows")
    time: str | None = _declare(None, TEXT, "the column that orders the rows, or none; by default the only date")
    group: str | None = _declare(None, TEXT, "a column whose groups each stay on one side of every split")
    seed: int = _declare(0, NON_NEGATIVE_INTEGER, "the seed of splits, folds and shuffles")

    degree: int | Literal["auto"] = _declare(1, DEGREE, "the polynomial degree, or auto", "model")
    interaction_only: bool = _declare(False, BOOLEAN, "products of columns, but no powers")
    curve: str = _declare("linear", make_choice_type(*CURVES, "auto"), "the function class")
    ceiling: float | None = _declare(None, NONZERO_NUMBER, "fix the logistic curve's ceiling")
    intercept: bool = _declare(True, BOOLEAN, "fit an intercept")
    standardize: bool = _declare(True, BOOLEAN, "penalize the coefficients of standardized terms")

    loss: str = _declare("mse", make_choice_type(*LOSS_NAMES), "the loss to minimize", "objective")
    quantile: float | None = _declare(None, FRACTION, "the quantile that --loss quantile fits")
    huber_threshold: float | None = _declare(None, POSITIVE_NUMBER, "the residual where the Huber loss becomes linear")
    l1: PenaltyOption = _declare(0.0, PENALTY, "the lasso penalty; auto or a list like 0.01,0.1 to cross-validate")
    l2: PenaltyOption = _declare(0.0, PENALTY, "the ridge penalty, likewise; a=0.1,b=1 fixes either for each target")
    unpenalized: Names = _declare((), NAME_LIST, "columns that are exempt from the penalties")
    positive: bool | Names = _declare(False, BOOLEAN_OR_NAME_LIST, "keep these columns' coefficients, or all, >= 0")

    folds: int = _declare(5, FOLD_COUNT, "folds for auto; 1 tunes on the validation rows", "selection and inference")
    fold_id: str | None = _declare(None, TEXT, "a column that gives each row's fold")
    rule: str = _declare("auto", make_choice_type("auto", "one-se", "min"), "the cross-validation selection rule")
    refit: bool = _declare(True, BOOLEAN, "after validation, fit the selected model on all rows")
    covariance: str = _declare("auto", make_choice_type(*COVARIANCES), "the type of standard errors; robust is HC3")
    cluster: Names = _declare((), NAME_LIST, "one or two columns to cluster the standard errors by")
    lags: int | None = _declare(None, NON_NEGATIVE_INTEGER, "the number of lags of Newey-West standard errors")
    test: Names = _declare((), NAME_LIST, "terms or columns to test jointly against zero")

    solver: str = _declare("both", make_choice_type("sgd", "exact", "both"), "which solvers to run", "training")
    schedule: str = _declare("auto", make_choice_type(*SCHEDULES), "the learning-rate schedule")
    lr: float | None = _declare(None, POSITIVE_NUMBER, "the learning rate; estimated from the data if omitted")
    batch_size: int | Literal["full"] | None = _declare(
        None, POSITIVE_INTEGER.with_choice("full"), "rows per step, or full"
    )
    epochs: int | None = _declare(None, POSITIVE_INTEGER, "the maximum number of epochs")
    tol: float | None = _declare(None, FRACTION, "the objective's relative tolerance; 1/4 standard error if omitted")
    patience: int | None = _declare(None, POSITIVE_INTEGER, "stop after this many epochs with no lower validation loss")
    precondition: bool = _declare(True, BOOLEAN, "precondition the gradient; disable for textbook SGD")

    accelerator: str = _declare("auto", make_choice_type("auto", "cpu", "cuda", "gpu"), "the device type", "hardware")
    devices: int = _declare(1, POSITIVE_INTEGER, "processes on each node, one for each GPU")
    num_nodes: int = _declare(1, POSITIVE_INTEGER, "the number of nodes, each started by torchrun")

    log_dir: str | None = _declare(None, TEXT, "the directory for runs; if omitted, logs (none in Python)", "output")
    name: str | None = _declare(
        None, TEXT, "NAME in LOG_DIR/NAME/version_N; if omitted, the stems of the data file and the config file"
    )
    resume: str | None = _declare(None, TEXT, "a run directory to resume")
    report: bool = _declare(True, BOOLEAN, "write the plots and report.html")
    json: bool = _declare(False, BOOLEAN, "print only the result, as JSON, on stdout")
    quiet: bool = _declare(False, BOOLEAN, "print no progress or notes")

    @classmethod
    def parse(cls, raw_values: Mapping[str, Any]) -> "Options":
        """Validate values from flags, YAML or keywords. None selects the default."""
        values = {}
        for key, value in raw_values.items():
            if key not in OPTION_TYPES:
                hint = _ALPHA_HINT if key == "alpha" else suggest_name(str(key), list(OPTION_TYPES))
                raise InputError(f"There is no option {key!r}.{hint}")
            if value is not None:
                values[key] = parse_option(key, OPTION_TYPES[key], value)
        options = cls(**values)
        if options.formula is not None:
            options = options._apply_formula(options.formula)
        options._validate_combinations()
        for key, value in values.items():
            if value != getattr(cls, key) and (requirement := options.find_unmet_requirement(key)):
                raise InputError(f"{format_flag(key)} would be ignored: it needs {requirement}. Change one of the two.")
        return options

    @property
    def has_target(self) -> bool:
        has_left_side = self.formula is not None and not self.formula.lstrip().startswith("~")
        return has_left_side or self.target is not None or bool(self.targets)

    @property
    def has_search(self) -> bool:
        """Whether a penalty, the degree or the curve is selected by held-out error."""
        has_fixed_penalties = isinstance(self.l1, float | dict) and isinstance(self.l2, float | dict)
        return not has_fixed_penalties or "auto" in (self.degree, self.curve)

    @property
    def is_penalized(self) -> bool:
        """Whether any target has a penalty, or a candidate for one, that is not 0."""
        return any(map(_is_nonzero, (self.l1, self.l2)))

    def is_target_penalized(self, name: str) -> bool:
        return any(_is_nonzero(value.get(name) if isinstance(value, dict) else value) for value in (self.l1, self.l2))

    @property
    def covariance_kind(self) -> str:
        """`covariance`, with auto resolved as far as the other options determine it."""
        if self.covariance != "auto":
            return self.covariance
        if self.cluster or self.group:
            return "cluster"
        return "auto" if self.lags is None else "hac"

    @property
    def has_inference(self) -> bool:
        """Whether these options allow standard errors and tests."""
        return self.is_least_squares and self.solver != "sgd" and not self.positive

    @property
    def is_linear(self) -> bool:
        """Whether the prediction is linear in the coefficients."""
        return self.curve in ("linear", "logarithmic")

    @property
    def is_least_squares(self) -> bool:
        return self.loss == "mse" and self.is_linear

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}

    def _apply_formula(self, text: str) -> "Options":
        """Reject options that the formula replaces, and take its intercept. Absorbed categories imply an intercept."""
        formula = parse_formula(text)
        for key in ("features", "degree", "interaction_only", *(("target", "targets") if formula.targets else ())):
            if getattr(self, key) != getattr(Options, key):
                raise InputError(f"--formula replaces {format_flag(key)}. Give only one of the two.")
        if self.curve == "logarithmic":
            raise InputError("--formula replaces --curve logarithmic. Write log(x) in the formula.")
        if not formula.intercept and self.curve != "linear":
            raise InputError(f"--curve {self.curve} needs its intercept. Remove the - 1 from the formula.")
        return replace(self, intercept=bool(formula.absorbed) or (self.intercept and formula.intercept))

    def _validate_combinations(self) -> None:
        if self.loss == "quantile" and self.quantile is None:
            raise InputError("--loss quantile needs the quantile to fit, such as --quantile 0.9.")
        if self.has_search and self.folds == 1 and not self.validation:
            raise InputError("--folds 1 tunes on the validation rows, but --validation is 0. Increase either.")
        if self.curve in ("exponential", "logistic", "auto") and not self.intercept:
            raise InputError(f"--curve {self.curve} needs its intercept, which is m or x0. Drop --no-intercept.")
        if len(self.cluster) > 2:
            raise InputError("--cluster takes one or two columns.")

    def find_unmet_requirement(self, key: str) -> str | None:
        """Describe what the option `key` lacks in order to have an effect. Return None if it has an effect."""
        has_holdout = isinstance(self.validation, float) and self.validation > 0
        match key:
            case _ if key in _SGD_OPTIONS and self.solver == "exact":
                return "--solver sgd or both"
            case "lr" if self.schedule == "line-search":
                return "a --schedule other than line-search, which computes each learning rate"
            case "patience" if not self.validation:
                return "validation rows"
            case "covariance" | "split" if getattr(self, key) in ("none", "permuted"):  # `read_config` sets permuted
                return None
            case "split" | "group" if not (has_holdout or (self.has_search and self.folds > 1) or self.has_inference):
                return "a validation fraction, an option set to auto, or a fit with standard errors"
            case "time" if self.time != "none" and self.split != "ordered" and not self.has_inference:
                return "--split ordered, or a fit with standard errors"
            case "folds" | "rule" | "fold_id" if not self.has_search:
                return "--l1, --l2, --degree or --curve set to auto"
            case "folds" if self.fold_id:
                return "no --fold-id, which defines the folds"
            case "interaction_only" if self.degree == 1:
                return "a --degree above 1"
            case "ceiling" if self.curve not in ("logistic", "auto"):
                return "--curve logistic"
            case "quantile" if self.loss != "quantile":
                return "--loss quantile"
            case "huber_threshold" if self.loss != "huber":
                return "--loss huber"
            case "unpenalized" if not self.is_penalized:
                return "--l1 or --l2"
            case "covariance" | "cluster" | "lags" | "test" if not self.has_inference:
                return "standard errors, and so the exact solver on a linear fit with --loss mse and no --positive"
            case "test" if self.covariance == "none":
                return "standard errors, which --covariance none skips"
            case "cluster" if self.covariance_kind != "cluster":
                return "--covariance cluster"
            case "lags" if self.covariance_kind != "hac":
                return "--covariance hac"
            case "name" if self.log_dir is None:
                return "--log-dir"
        return None


OPTION_TYPES: dict[str, OptionType] = {option.name: option.metadata["type"] for option in fields(Options)}


def append_option_docs[F](function: F) -> F:
    """Decorator that lists the keyword options at the end of the docstring, so that `help` shows what --help does."""
    lines = [(function.__doc__ or "").rstrip()]
    for option in fields(Options):
        if option.name not in ("data", "target"):
            help_text = convert_flags_to_keywords(option.metadata["help"])
            description = option.metadata["type"].description
            lines.append(f"        {option.name}={option.default!r}: {help_text} ({description})")
    function.__doc__ = "\n".join(lines)
    return function
