"""Figures 3 to 7, 10 and 11 of "Deep-RBF Networks Revisited"."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from rejectbench.bench.report.style import COLOURS, DASHES, look, panels


def decision_surfaces(points: pd.DataFrame) -> Figure:
    data, surfaces = points[points.model == "data"], points[points.model != "data"]
    figure, axes = panels(3, 3, (3.3, 3.7), sharey=True)
    for panel, (name, grid) in zip(axes, surfaces.groupby("model", sort=False), strict=True):
        answers = grid.pivot(index="y", columns="x", values="answer")
        panel.pcolormesh(
            answers.columns,
            answers.index,
            answers,
            cmap=ListedColormap(["white", *COLOURS[:3]]),
            vmin=-1.5,
            vmax=2.5,
            alpha=0.35,
        )
        for label, rows in data.groupby("answer"):
            panel.scatter(rows.x, rows.y, s=5, linewidths=0, **look(label))
        panel.set(title=name, aspect=1)
    return figure


def feature_map(points: pd.DataFrame) -> Figure:
    figure, (panel,) = panels(1, 1, (5.5, 5))
    for label, rows in points.groupby("label"):
        panel.scatter(rows.x, rows.y, s=7, linewidths=0, **look(label))
        panel.text(
            rows.x.median(),
            rows.y.median(),
            str(label),
            size=13,
            ha="center",
            va="center",
            bbox={"fc": "white", "alpha": 0.8, "boxstyle": "circle"},
        )
    panel.set(xticks=[], yticks=[], title="t-SNE of rbf-ml's ten features")
    return figure


def output_histograms(counts: pd.DataFrame) -> Figure:
    figure, axes = panels(10, 5, (2.3, 1.9))
    for panel, (digit, rows) in zip(axes, counts.groupby("digit"), strict=True):
        panel.fill_between(rows.output, rows.own, step="mid", color=COLOURS[0], label="the class's own digits")
        panel.step(rows.output, rows.others, where="mid", color=COLOURS[3], label="other digits")
        panel.set(title=f"output {digit}", ylim=(0, None))
        panel.locator_params("x", nbins=3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def accuracy_against_lambda(variants: pd.DataFrame) -> Figure:
    rows = (
        variants.assign(margin=variants.model.str.extract(r"lambda(\d+)")[0].astype(float))
        .dropna()
        .sort_values("margin")
    )
    figure, axes = panels(2, 2, (4.2, 3), sharey=True)
    for panel, scale in zip(axes, ("linear", "log"), strict=True):
        panel.plot(rows.margin, rows.accuracy_pct, **look(0))
        panel.fill_between(
            rows.margin, rows.accuracy_low_pct, rows.accuracy_high_pct, color=COLOURS[0], alpha=0.15, linewidth=0
        )
        panel.set(xscale=scale, xlabel="lambda")
    axes[0].set_ylabel("test accuracy without rejection, %")
    return figure


def accuracy_against_lambda_eval(curves: pd.DataFrame) -> Figure:
    figure, axes = panels(2, 2, (4.2, 3))
    for panel, lowest in zip(axes, (0, 94), strict=True):
        for number, (margin, rows) in enumerate(curves.groupby("margin")):
            panel.plot(
                rows.lambda_eval,
                100 * rows.right / rows.inputs,
                color=COLOURS[number],
                linestyle=DASHES[number],
                label=f"lambda {margin}",
            )
        panel.set(xlabel="lambda_eval", ylabel="test accuracy with rejection, %", ylim=(lowest, 100))
    axes[0].legend()
    return figure


def _image_grid(panel: Axes, cells: dict[tuple[int, int], tuple[str, bool]], shape: tuple[int, int]) -> None:
    """cells: by (row, column), the pixels in hexadecimal and whether to mark the image with a dot."""
    sheet = np.full((30 * shape[0], 30 * shape[1]), 255)
    for (row, column), (pixels, marked) in cells.items():
        sheet[30 * row + 1 : 30 * row + 29, 30 * column + 1 : 30 * column + 29] = np.frombuffer(
            bytes.fromhex(pixels[1:]), np.uint8
        ).reshape(28, 28)
        if marked:
            panel.plot(30 * column + 26, 30 * row + 3, ".", color=COLOURS[1])
    panel.imshow(sheet, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    panel.set_yticks([])


def rubbish_grid(images: pd.DataFrame) -> Figure:
    figure, axes = panels(2, 1, (8, 1.3))
    for panel, (model, rows) in zip(axes, images[images.label < 0].groupby("model", sort=False), strict=True):
        _image_grid(
            panel,
            {(0, row.target + 1): (row.pixels, row.target >= 0 and not row.holds) for row in rows.itertuples()},
            (1, 11),
        )
        panel.set_xticks(np.arange(11) * 30 + 14.5, ["input", *map(str, range(10))])
        panel.set_title(model)
    return figure


def digit_grid(images: pd.DataFrame) -> Figure:
    figure, axes = panels(2, 2, (5, 5.7))
    for panel, (model, rows) in zip(axes, images[images.label >= 0].groupby("model", sort=False), strict=True):
        _image_grid(
            panel, {(row.label, row.target): (row.pixels, not row.holds) for row in rows.itertuples()}, (10, 10)
        )
        panel.set_xticks(np.arange(10) * 30 + 14.5, map(str, range(10)))
        panel.set(title=model, xlabel="target; the inputs are on the diagonal")
    return figure
