"""Migrations from format 1, whose parameters are one vector: (*coefficients, intercept, ceiling)."""

import math
from typing import Any

import torch
from torch import Tensor

from torchreg.model.links import create_link
from torchreg.model.params import Params
from torchreg.model.terms import Numeric, Terms

type Tensors = dict[str, Tensor]


def migrate_model(metadata: dict[str, Any], old_tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Convert the contents of model.json and model.safetensors to format 2."""
    shape, settings, intervals = metadata["shape"], metadata["model"], metadata["intervals"]
    terms = Terms.from_numeric(
        Numeric(shape["inputs"], shape["degree"], shape["interaction_only"], shape["logarithm"]), shape["levels"]
    )
    tensors = {f"model.{name}": old_tensors[name] for name in ("weight", "bias", "mean", "scale")}
    for name, new_name in (("features.fill", "imputer.mean"), ("features.center", "terms.0.center")):
        if name in old_tensors:
            tensors[f"model.{new_name}"] = old_tensors[name]
    if create_link(settings["curve"]).parameter_count:
        tensors["model.link_params"] = old_tensors["ceiling"][None]
    # A level's frequency is its indicator's mean or, without an intercept, the square of its scale.
    frequencies = old_tensors["mean"] if settings["intercept"] else old_tensors["scale"].nan_to_num(posinf=0) ** 2
    for index, term_slice in enumerate(terms.group_slices[1:], 1):
        tensors[f"model.terms.{index}.shares"] = frequencies[term_slice]

    covariance = residuals = None
    root = old_tensors.get("intervals.root")  # root @ root.T is the covariance of (*coefficients, intercept)
    if root is not None:
        coef = root[:-1].T / old_tensors["scale"]
        covariance = {"kind": "classical", "df": intervals["freedom"], "clusters": [], "lags": None}
        tensors |= {
            "covariance.basis.coef": coef,
            "covariance.basis.intercept": root[-1] - coef @ old_tensors["mean"],
            "covariance.null.coef": coef[:0],
            "covariance.null.intercept": root[-1, :0],
            "covariance.middle": root.new_ones(1),
            "covariance.sigma2": root.new_full((1,), intervals["noise"]),
        }
    if (magnitudes := old_tensors.get("intervals.residuals")) is not None:
        residuals = {"signed": False, "has_missing": True, "has_unseen": True}
        tensors |= {
            "residuals.plain": magnitudes[None],
            "residuals.effective_rows": magnitudes.new_full((1,), len(magnitudes)),
        }
    migrated = {
        "schema": metadata["schema"],
        "model": {"terms": terms.to_config(), "targets": None, **settings},
        "intervals": {
            "covers_mean": root is not None,
            "by_formula": root is not None,
            "usual_weight": intervals["usual_weight"],
            "refusal": intervals["refusal"],
        },
        "residuals": residuals,
        "covariance": covariance,
        "inference": None,
    }
    return migrated, tensors


def migrate_result(record: dict[str, Any]) -> dict[str, Any]:
    """Add to result.json the keys that `parse_result` reads and format 1 lacks."""
    solutions = {solver: {"rates": {"step": [], "lr": []}, **values} for solver, values in record["solutions"].items()}
    if inference := record["inference"]:
        inference = {"clusters": {}, "lags": None, "within_r2": None, "df": inference["df_residual"], **inference}
    return record | {
        "solutions": solutions,
        "inference": inference,
        "penalized": bool(record["selected"]["l1"] or record["selected"]["l2"]),
        "cluster": [],
        "refit": False,
        **dict.fromkeys(("formula", "device", "shared_seconds", "targets", "test")),
    }


def migrate_checkpoint(state: dict[str, Any], template: Params) -> dict[str, Any] | None:
    """Return `state` in format 2 with only its parameters and history, or None if `template` has other terms."""
    parameter_count = template.flatten().shape[1]
    parameters, history = state["progress"]["earlier"][-1][0], state["history"]
    if len(parameters) != template.coef.shape[1] + 2:
        return None
    best = None
    if state["best"]:
        epoch, best_parameters = state["best"]
        best = {
            "epoch": epoch,
            "loss": history[epoch - 1].get("val/loss", math.inf),
            "params": best_parameters[None, :parameter_count],
            "converged": parameters.new_zeros(1, dtype=torch.bool),
        }
    return {
        "convergence": {"params": parameters[None, :parameter_count]},
        "epochs": history,
        "rates": {"step": [], "lr": []},
        "best": best,
        "scheduler": None,
    }
