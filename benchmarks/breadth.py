"""Time every feature against a peer: `python -m benchmarks.breadth [ROWS ...] [--only WORD ...]`.

A cell holds torchreg's time and the peer-to-torchreg ratio. Exits with an error if a case fails or the answers differ.
"""

import argparse
import traceback
import warnings

from benchmarks.cases import generate_cases
from benchmarks.measure import format_duration, format_ratio, print_header, print_row, time_call_once_if_slow
from benchmarks.metrics import compute_relative_error, exit_on_failures


def measure_case(case, with_peer, max_seconds):
    """Return a table cell with the time and the ratio, and the relative error between the two answers."""
    seconds, torchreg_result = time_call_once_if_slow(case.run_torchreg, max_seconds)
    if not with_peer:
        return format_duration(seconds), 0
    peer_seconds, peer_result = time_call_once_if_slow(case.run_peer, max_seconds)
    return f"{format_duration(seconds)}, {format_ratio(peer_seconds / seconds)}", compute_relative_error(
        *case.get_answers(torchreg_result, peer_result)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[500, 100_000], help="the small size first, to warm up")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases with any of these words")
    parser.add_argument("--no-peers", action="store_true", help="run only torchreg")
    parser.add_argument(
        "--max-seconds", type=float, default=0.7, help="the seconds to spend on repeats of one implementation"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header(
        "Case", "Peer", *(f"{row_count:,} rows" for row_count in arguments.rows), "Answers differ by", "Method"
    )
    failures = []
    for sized_cases in zip(*map(generate_cases, arguments.rows), strict=True):
        case = sized_cases[0]
        if not any(word in case.name for word in arguments.only):
            continue
        try:
            cells, errors = zip(
                *(
                    measure_case(sized_case, not arguments.no_peers, arguments.max_seconds)
                    for sized_case in sized_cases
                ),
                strict=True,
            )
        except Exception:
            traceback.print_exc()
            failures.append(case.name)
            print_row(case.name, case.peer, *["**FAILED**"] * len(sized_cases), "", case.note)
            continue
        answer = "" if arguments.no_peers else ", ".join(f"{error:.0e}" for error in errors)
        if not all(error <= case.tolerance for error in errors):
            failures.append(case.name)
            answer = f"**DIFFERS:** {answer}"
        print_row(case.name, case.peer, *cells, answer, case.note)
    exit_on_failures(failures)


if __name__ == "__main__":
    main()
