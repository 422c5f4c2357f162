"""Figures 2 to 8 of "Interpretable Learning with Distance Aware Radial Basis Function Networks"."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit

from rejectbench.bench.report import uncertainty
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.style import COLOURS, DASHES, look, panels

_SETS = ("test", "ambiguous", "fashion")


def _scatter(panel: Axes, points: pd.DataFrame, across: str, up: str) -> None:
    for label, name, number in ((0, "class 1", 0), (1, "class 2", 1), (-1, "far points", 2)):
        rows = points[(points.label == label) & (points.kind != "grid")]
        panel.scatter(rows[across], rows[up], s=7, linewidths=0, label=name, **look(number))


def hidden_spaces(points: pd.DataFrame) -> Figure:
    """Figures 2a, 2b and 3, for one model's points."""
    centroids = points[points.kind == "centroid"]
    titles = ["input space", *(["class 1's space", "class 2's space"] if len(centroids) else ["hidden space"])]
    figure, axes = panels(len(titles), 3, (3.3, 3.2))
    for panel, title, (across, up) in zip(axes, titles, (("x", "y"), ("u0", "v0"), ("u1", "v1")), strict=False):
        _scatter(panel, points, across, up)
        if across != "x":
            panel.scatter(
                centroids[across], centroids[up], s=130, facecolors="none", edgecolors="black", linewidths=1.5
            )
        panel.set_title(title)
    if not len(centroids):  # the softmax network's boundary, from where its answers change
        grid = points[points.kind == "grid"].pivot(index="y", columns="x", values="answer")
        axes[0].contour(grid.columns, grid.index, grid, [0.5], colors="black", linestyles="--", linewidths=1)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, markerscale=2)
    figure.suptitle(points.model.iloc[0])
    return figure


def confidence_maps(moons: pd.DataFrame) -> Figure:
    figure, axes = panels(3, 3, (3.5, 3.2), sharey=True)
    for panel, (name, points) in zip(axes, moons.groupby("model"), strict=True):
        grid = points[points.kind == "grid"].pivot(index="y", columns="x", values="confidence")
        image = panel.contourf(grid.columns, grid.index, grid, np.linspace(0, 1, 11), cmap="Greys_r")
        _scatter(panel, points, "x", "y")
        panel.set_title(name)
    figure.colorbar(image, ax=axes, label="confidence")
    return figure


def samples(images: pd.DataFrame, run: Run) -> Figure:
    figure, axes = panels(3, 1, (7, 1.05))
    for panel, name in zip(axes, _SETS, strict=True):
        row = [
            np.frombuffer(bytes.fromhex(pixels[1:]), np.uint8).reshape(28, 28)
            for pixels in images.pixels[images.set == name]
        ]
        panel.imshow(np.hstack(row), cmap="gray", interpolation="nearest")
        panel.set_title(run.manifest["sets"][name]["title"])
        panel.axis("off")
    return figure


def outcomes(run: Run) -> Figure:
    """Figure 6: on each set, what each network accepts as each digit, and why it rejects the rest."""
    figure, axes = panels(6, 3, (3.9, 2.5))
    cells = [(model, name) for model in ("duq-paper", "cnn-screened") for name in _SETS]
    for panel, (model, name) in zip(axes, cells, strict=True):
        answers = run.answers[(run.answers.model == model) & (run.answers.set == name)]
        foreign = answers.ood_confidence.fillna(answers.confidence) < run.manifest["models"][model]["threshold"]
        kinds = {
            "accepted": answers.prediction >= 0,
            "ambiguous": (answers.prediction < 0) & ~foreign,
            "out of distribution": (answers.prediction < 0) & foreign,
        }
        bottom = np.zeros(10)
        for (kind, chosen), colour, hatch in zip(kinds.items(), COLOURS, ("", "xxxx", "////"), strict=False):
            counts = np.bincount(answers.best[chosen], minlength=10)
            panel.bar(
                range(10), counts, bottom=bottom, color=colour, hatch=hatch, edgecolor="white", linewidth=0, label=kind
            )
            bottom += counts
        panel.set(title=f"{model}\n{run.manifest['sets'][name]['title']}", xticks=range(10), xlabel="best class")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return figure


def densities(run: Run, model: str) -> Figure:
    """Figures 7 and 8, as histograms: a kernel estimate would spill past 0 and 1."""
    figure, axes = panels(2, 2, (4.4, 3.2), sharey=True)
    for panel, measure, title in zip(axes, ("ood_confidence", "snr_log_odds"), ("confidence", "SNR"), strict=True):
        scores = uncertainty.scores(run, measure)
        for number, name in enumerate(_SETS):
            logs = scores[model, name]
            values = np.exp(logs) if measure == "ood_confidence" else expit(logs)
            counts, edges = np.histogram(values, 40, (0, 1))
            panel.stairs(
                100 * counts / max(1, len(values)),
                edges,
                color=COLOURS[number],
                linestyle=DASHES[number],
                linewidth=1.5,
                label=run.manifest["sets"][name]["title"],
            )
        panel.axvline(0.7, color="black", linewidth=0.7)
        panel.set(xlabel=title, yscale="log", ylim=(0.03, 120))
    axes[0].set_ylabel("inputs, %")
    figure.suptitle(model)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
