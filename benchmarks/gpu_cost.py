"""Model each GPU case's time on an H100, without a GPU: `python -m benchmarks.gpu_cost [CASE ...]`.

See `cost_model`: these are estimates, not timings. Exits with an error if an answer is wrong.
"""

import argparse
import sys

from benchmarks.cost_model import CostModel
from benchmarks.gpu_cases import MODELED_CASES, WARM_UP_SCALE
from benchmarks.measure import format_duration, print_header, print_row


def run_case(cost_model, case, scale, repeat_count):
    """Print the median cost of `case`, and return whether its answer is correct."""
    case.fit(*case.make_input(min(scale, WARM_UP_SCALE)))
    arguments = case.make_input(scale)
    results = []
    costs = [cost_model.estimate_cost(lambda: results.append(case.fit(*arguments))) for _ in range(repeat_count)]
    cost = sorted(costs, key=lambda cost: cost.seconds)[repeat_count // 2]
    violation = case.compute_violation(results[-1], *arguments)
    print_row(
        case.title,
        format_duration(cost.seconds),
        format_duration(case.target_seconds) if case.target_seconds and scale == 1 else "",
        format_duration(cost.host_seconds),
        format_duration(cost.kernel_seconds),
        f"{cost.launch_count:,}",
        f"{cost.sync_count:,}",
        f"{cost.uploaded_bytes / 1e6:,.1f} + {cost.downloaded_bytes / 1e6:,.1f}",
        f"{violation:.0e}",
    )
    return violation <= case.max_violation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=MODELED_CASES, help="all unless given")
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the stated sizes")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cost_model = CostModel()
    print_header("Task", "Modeled", "Target", "Host", "Kernels", "Launches", "Syncs", "MB up + down", "Violation")
    wrong_cases = [
        name
        for name in arguments.cases or MODELED_CASES
        if not run_case(cost_model, MODELED_CASES[name], arguments.scale, arguments.repeats)
    ]
    if wrong_cases:
        sys.exit(f"Wrong answers: {', '.join(wrong_cases)}.")


if __name__ == "__main__":
    main()
