"""Runs a Lightning Trainer on the processes and the device that hold the rows, without its routine messages."""

import logging
import re
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch.utils.data import DataLoader
from tqdm import tqdm

from torchreg.data.rows import Rows
from torchreg.runtime.global_state import preserve_warning_filters, share_across_threads
from torchreg.runtime.process_group import ProcessGroup
from torchreg.training.summary import TrainingHistory

SUPPRESSED_MESSAGES = (
    "Tip: |GPU available|TPU available|LOCAL_RANK|`Trainer.fit` stopped|Detected KeyboardInterrupt|Tensor Cores"
    "|does not have many workers|`IterableDataset` has `__len__`|no `val_dataloader`|smaller than the logging interval"
    "|sync_dist=True|LeafSpec|`srun` command|module\\(s\\) in eval mode|`broadcast_buffers` is deprecated"
)


def run_trainer(
    module: LightningModule,
    loaders: tuple[DataLoader, DataLoader | None],
    rows: Rows,
    max_epochs: int,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
) -> None:
    """Fit `module` on the training and validation `loaders`. SIGINT and SIGTERM behave as they do outside Lightning."""
    processes = rows.processes
    device_count = processes.size // processes.node_count
    strategy: Strategy = SingleDeviceStrategy(rows.device)
    with _suppress_messages(), _preserve_signal_handlers():
        if processes.size > 1:
            strategy = DDPStrategy(parallel_devices=[rows.device] * device_count, broadcast_buffers=False)
        trainer = Trainer(
            accelerator=rows.device.type,
            strategy=strategy,
            devices=device_count,
            num_nodes=processes.node_count,
            plugins=[_ExternalProcessEnvironment(processes)],
            max_epochs=max_epochs,
            callbacks=[_RestoreSigtermHandler(), *callbacks],
            logger=list(loggers) or False,
            enable_checkpointing=any(isinstance(callback, lightning_callbacks.Checkpoint) for callback in callbacks),
            enable_progress_bar=any(isinstance(callback, lightning_callbacks.ProgressBar) for callback in callbacks),
            enable_model_summary=False,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            inference_mode=False,
        )
        try:
            trainer.fit(module, *loaders)
        except SystemExit:
            if trainer.received_sigterm:  # the signal arrived before `_RestoreSigtermHandler` ran
                raise SystemExit(143) from None
            if trainer.interrupted:  # Lightning converts Ctrl-C to exit status 1
                raise KeyboardInterrupt from None
            raise


class _ExternalProcessEnvironment(LightningEnvironment):
    """Tells Lightning that the processes are already running."""

    def __init__(self, processes: ProcessGroup) -> None:
        super().__init__()
        self._processes = processes

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._processes.local_rank

    def node_rank(self) -> int:
        return self._processes.rank * self._processes.node_count // self._processes.size

    def teardown(self) -> None:
        """The base class deletes WORLD_SIZE, which a later fit under torchrun needs."""


class _RestoreSigtermHandler(Callback):
    """Removes Lightning's SIGTERM handler, which exits with status 0."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread() and self._handler is not None:
            signal.signal(signal.SIGTERM, self._handler)


class ProgressBar(Callback):
    def __init__(self, history: TrainingHistory) -> None:
        self._history = history

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        batch_count = trainer.num_training_batches
        self._bar = tqdm(desc="SGD epoch 1", total=batch_count, unit="batch", leave=False, disable=None)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and self._history.epochs:
            last = self._history.epochs[-1]
            self._bar.n = 0
            self._bar.set_description(f"SGD epoch {last['epoch'] + 1}", refresh=False)
            self._bar.set_postfix(loss=f"{last['train/loss']:.6g}", gap=f"{last['train/gap']:.0e}", refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar.close()


@share_across_threads
@contextmanager
def _suppress_messages() -> Iterator[None]:
    """Filter out the log records and warnings that match SUPPRESSED_MESSAGES. All others still appear."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not re.search(SUPPRESSED_MESSAGES, record.getMessage())

    names = ("pytorch.utilities.rank_zero", "fabric.utilities.rank_zero", "pytorch.accelerators.cuda")
    loggers = [logging.getLogger(f"lightning.{name}") for name in names]
    with preserve_warning_filters():
        warnings.filterwarnings("ignore", f"(?s).*({SUPPRESSED_MESSAGES})")
        for logger in loggers:
            logger.addFilter(is_relevant)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(is_relevant)


@contextmanager
def _preserve_signal_handlers() -> Iterator[None]:
    """Restore the SIGINT and SIGTERM handlers on exit. After Ctrl-C, Lightning leaves SIGINT ignored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
