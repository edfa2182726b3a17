"""Colors, tick formats and legends that all plots share."""

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullLocator, ScalarFormatter

from torchreg.report.text import format_label

BLUE = "#2f6db3"
ORANGE = "#d9731a"
GRAY = "#777777"
LIGHT_GRAY = "#bbbbbb"


class ThousandsFormatter(ScalarFormatter):
    """Add thousands separators to integer ticks of five or more digits."""

    def __init__(self) -> None:
        super().__init__()
        self.set_powerlimits((-5, 7))  # more digits would not fit the margin

    def __call__(self, x: float, pos: int | None = None) -> str:
        text = super().__call__(x, pos)
        digits = text.removeprefix("−")
        return text.replace(digits, f"{int(digits):,}") if digits.isdigit() and len(digits) > 4 else text


def set_log_ticks(axis: Axis, decade_count: float) -> None:
    """Label a logarithmic `axis` with plain numbers, because mathtext is slow to render."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=9) if decade_count < 2 else LogLocator(numticks=6))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:,g}")


def escape_label(name: str, max_length: int = 45) -> str:
    return format_label(name, max_length).replace("$", r"\$")  # an unescaped $ starts mathtext


def add_legend_above(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=3, frameon=False, fontsize=8)
