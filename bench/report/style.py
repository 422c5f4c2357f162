"""One look for every figure. Colours are Okabe and Ito's, and never the only cue."""

import io
import math
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999", "#F0E442", "#882255")
MARKERS = "os^Dv<>PX*"
DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "figure.dpi": 100,
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.4,
}


def look(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def plain(text: str) -> str:
    """A user's name, safe from matplotlib's maths mode."""
    return text.replace("$", r"\$")


def panels(count: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, list[Axes]]:
    """size: of one panel, in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns, **shared)))
    for unused in axes[count:]:
        unused.set_visible(False)
    return figure, axes[:count]


def png(draw: Callable[[], Figure]) -> bytes:
    """With a palette, which makes the files a third of the size."""
    with matplotlib.rc_context(_STYLE):
        pixels, size = FigureCanvasAgg(draw()).print_to_buffer()
    buffer = io.BytesIO()
    Image.frombytes("RGBA", size, pixels).convert("RGB").quantize(dither=Image.Dither.NONE).save(buffer, "png")
    return buffer.getvalue()
