"""SGD's state between epochs, to and from a checkpoint's dictionary. The string keys are part of the saved format."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from torchreg.objective.objective import Evaluation
from torchreg.training.convergence import ConvergenceMonitor, Progress
from torchreg.training.summary import BestEpoch, TrainingHistory

type State = dict[str, Any]

# From saved keys to field names.
EVALUATION_FIELDS = {
    "smoothing": "smoothing",
    "loss": "loss",
    "mse": "mse",
    "value": "value",
    "smoothed_value": "smoothed_value",
    "smoothing_gap": "smoothing_gap",
    "hessian": "hessian",
}
PROGRESS_FIELDS = {
    "step_scale": "step_scale",
    "last_decrease": "previous_decrease",
    "lowest_value": "lowest_value",
    "lowest_gap": "lowest_gap",
    "epochs": "epoch_count",
    "idle": "stalled_epoch_count",
}
BEST_EPOCH_FIELDS = {"epoch": "epoch", "loss": "loss", "params": "flat_params", "converged": "converged"}


def build_state(monitor: ConvergenceMonitor, history: TrainingHistory, scheduler: LRScheduler) -> State:
    """Collect everything that the next epoch depends on."""
    assert monitor.certificate
    evaluation = monitor.certificate.evaluation
    return {
        "convergence": {
            "params": evaluation.params.flatten(),
            "gradient": evaluation.gradient.flatten(),
            "leverage": monitor.preconditioner.max_leverage,
            **_get_fields(evaluation, EVALUATION_FIELDS),
            **_get_fields(monitor.progress, PROGRESS_FIELDS),
        },
        "epochs": history.epochs,
        "rates": {"step": history.rate_steps, "lr": history.rates},
        "best": _get_fields(history.best, BEST_EPOCH_FIELDS) if history.best else None,
        "scheduler": {"state": scheduler.state_dict(), "lr": scheduler.optimizer.param_groups[0]["lr"]},
    }


def read_history(state: State) -> TrainingHistory:
    best = BestEpoch(**_to_arguments(state["best"], BEST_EPOCH_FIELDS)) if state["best"] else None
    return TrainingHistory(state["epochs"], state["rates"]["step"], state["rates"]["lr"], best)


def restore_monitor(state: State, monitor: ConvergenceMonitor) -> None:
    """Make the saved iterate `monitor`'s current one."""
    saved = state["convergence"]
    params = monitor.start.unflatten(saved["params"])
    if "gradient" not in saved:  # format 1 has only the parameters
        monitor.accept(monitor.evaluate(params, monitor.tolerance.compute_initial_smoothing(params)))
        return
    gradient = params.unflatten(saved["gradient"])
    evaluation = Evaluation(params, gradient=gradient, **_to_arguments(saved, EVALUATION_FIELDS))
    monitor.restore(evaluation, Progress(**_to_arguments(saved, PROGRESS_FIELDS)), saved["leverage"])


def restore_scheduler(state: State, scheduler: LRScheduler) -> None:
    if saved := state["scheduler"]:
        scheduler.load_state_dict(saved["state"])
        scheduler.optimizer.param_groups[0]["lr"] = saved["lr"]


def _get_fields(source: object, fields: dict[str, str]) -> State:
    return {key: getattr(source, name) for key, name in fields.items()}


def _to_arguments(saved: State, fields: dict[str, str]) -> dict[str, Any]:
    return {name: saved[key] for key, name in fields.items()}
