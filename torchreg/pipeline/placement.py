"""Choose the device for a fit, and move the dataset there."""

from functools import partial
from typing import Any

import torch

from torchreg.config.options import Options
from torchreg.data.blocks import is_scipy_sparse
from torchreg.data.rows import Rows
from torchreg.data.store import RowStore
from torchreg.io.dataset import Dataset, DatasetReader
from torchreg.io.inputs import Inputs
from torchreg.model.polynomial import count_terms
from torchreg.preprocessing.candidates import MAX_DEGREE
from torchreg.runtime.devices import CPU, choose_device, require_gpus, start_cuda_in_background
from torchreg.runtime.process_group import ProcessGroup

# Nominal rates per second, of one CPU thread and of a GPU. That of the GPU's float64 products lies between those of
# consumer and data center GPUs, because querying the model would initialize CUDA.
THREAD_MULTIPLY_ADD_RATE, GPU_MULTIPLY_ADD_RATE = 2e10, 5e12
THREAD_CELL_RATE, GPU_CELL_RATE = 4e8, 5e10  # of a pass, which converts, reads and writes each cell
MAX_PASS_THREAD_COUNT = 8  # more threads saturate the memory's bandwidth
UPLOAD_CELL_RATE = 4e9  # 25 GB a second, for cells of 4 to 8 bytes
GPU_FIT_SECONDS, GPU_PASS_SECONDS = 0.02, 0.002  # spent on launches and synchronizations
ITERATION_COUNT = 20  # typical of an iterative solver
AUTO_PENALTY_COUNT = 50


def validate_accelerator(options: Options, processes: ProcessGroup) -> None:
    """Raise if a requested GPU is missing, and let it initialize while files are parsed. Call it before reading."""
    if options.accelerator not in ("auto", "cpu"):
        processes.run_with_error_broadcast(lambda: require_gpus(processes.local_size))
        if options.data:
            start_cuda_in_background(torch.device("cuda", processes.local_rank))


def create_reader(inputs: Inputs, options: Options, processes: ProcessGroup) -> DatasetReader:
    """Return a reader that uploads large arrays before it checks them, if their fit will run on a GPU."""

    def upload_store(store: RowStore) -> None:
        Rows(store, len(store)).to_device(_choose_fit_device(store, len(store), inputs.data, options, processes))

    return DatasetReader(inputs, processes, upload_store)


def move_to_device(dataset: Dataset, data: Any, options: Options) -> Dataset:
    """Return `dataset` on the device that its estimated work justifies. Either every process gets a GPU, or none.

    `data` is the argument that `dataset` was read from. If it is a CUDA tensor, the accelerator "auto" prefers a GPU.
    """
    rows = dataset.train
    data = next((copy.rows for copy in reversed(rows.store.device_copies.values())), data)  # see `create_reader`
    return dataset.to_device(_choose_fit_device(rows.store, rows.total_row_count, data, options, rows.processes))


def _choose_fit_device(
    store: RowStore, row_count: int, data: Any, options: Options, processes: ProcessGroup
) -> torch.device:
    saved_seconds = estimate_saved_seconds(store, row_count // processes.size, options)
    choose_local_device = partial(choose_device, process_count=processes.local_size, saved_seconds=saved_seconds)
    device = processes.run_with_error_broadcast(
        lambda: choose_local_device(options.accelerator, processes.local_rank, data)
    )
    return CPU if CPU in processes.all_gather(device) else device


def estimate_saved_seconds(store: RowStore, row_count: int, options: Options) -> float:
    """Estimate the time of a fit of `row_count` rows on the CPU minus that on an initialized GPU, upload included."""
    target_count = store.target_count
    stored_count = store.bytes_per_row // 8
    degree = 2 if options.degree == "auto" else min(options.degree, MAX_DEGREE)
    term_count = count_terms(stored_count - target_count, degree, options.interaction_only)
    rank = min(term_count, row_count)
    fit_count = 1 + options.folds if options.has_search else 1
    grids = [range(AUTO_PENALTY_COUNT) if penalty == "auto" else penalty for penalty in (options.l1, options.l2)]
    penalty_count = max(len(grid) if isinstance(grid, tuple | range) else 1 for grid in grids)
    # One Gram matrix serves all folds and penalties of least squares. Other losses need one for each Newton step.
    gram_count = 1 if options.is_least_squares else ITERATION_COUNT * fit_count * penalty_count
    gram_count += options.has_inference and options.covariance != "none"
    is_iterative = is_scipy_sparse(store.x) or store.codes is not None
    pass_count = gram_count + ITERATION_COUNT * ((options.solver != "exact") + is_iterative)
    solve_count = fit_count * penalty_count * target_count * (ITERATION_COUNT if options.l1 else 1)
    multiply_add_count = float(term_count) * (row_count * pass_count * target_count + solve_count * rank)
    if not is_scipy_sparse(store.x):
        multiply_add_count += gram_count * row_count * term_count * rank / 2 + fit_count * rank**3
    cell_count = pass_count * row_count * (term_count + target_count)

    thread_count = torch.get_num_threads()
    cpu_seconds = multiply_add_count / (THREAD_MULTIPLY_ADD_RATE * thread_count)
    cpu_seconds += cell_count / (THREAD_CELL_RATE * min(thread_count, MAX_PASS_THREAD_COUNT))
    gpu_seconds = multiply_add_count / GPU_MULTIPLY_ADD_RATE + cell_count / GPU_CELL_RATE
    gpu_seconds += row_count * stored_count / UPLOAD_CELL_RATE + GPU_FIT_SECONDS + pass_count * GPU_PASS_SECONDS
    return cpu_seconds - gpu_seconds
