"""Building a markdown page, and the figure files that it shows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rejectbench.bench.report.style import png
from rejectbench.bench.report.text import folded, number, to_markdown


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [f"# {title}"]
        self.figures: dict[str, Callable[[], bytes]] = {}

    def text(self, *paragraphs: str) -> None:
        self._parts += paragraphs

    def table(self, table: pd.DataFrame, fold: str | None = None) -> None:
        body = to_markdown(readable(table))
        self._parts.append(folded(fold, body) if fold else body)

    def figure(self, name: str, caption: str, draw: Callable[..., Figure], *arguments: Any) -> None:
        self.figures[f"figures/{name}.png"] = partial(png, partial(draw, *arguments))
        self._parts += [f"![{name}](figures/{name}.png)", f"*{caption}*"]

    def markdown(self) -> bytes:
        return ("\n\n".join(part.rstrip() for part in self._parts) + "\n").encode()


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Each interval beside its rate, and without columns that say nothing."""
    table = table.copy()
    for low in [column for column in table if column.endswith("_low_pct")]:
        value, high = low.replace("_low", ""), low.replace("_low", "_high")
        table[value] = [
            number(value, rate) + ("" if pd.isna(least) else f" ({least:.1f} to {most:.1f})")
            for rate, least, most in zip(table[value], table[low], table[high], strict=True)
        ]
        table = table.drop(columns=[low, high])
    silent = [
        column
        for column in ("errors", "flags", "eps")
        if column in table and not table[column].fillna(0).astype(bool).any()
    ]
    return table.drop(columns=silent)
