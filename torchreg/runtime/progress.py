"""Progress bars, shown only on a terminal."""

from collections.abc import Iterable


def track_progress[T](items: Iterable[T], label: str, enabled: bool, total: int | None = None) -> Iterable[T]:
    """Wrap `items` in a progress bar that appears after one second."""
    if not enabled:
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, unit="block", delay=1, leave=False, disable=None)
