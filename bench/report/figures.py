"""The figures of any run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rejectbench.bench.report.style import COLOURS, DASHES, look, panels, plain


def _numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce")  # an `error` cell leaves a gap


def _by_network(table: pd.DataFrame) -> tuple[Figure, Iterator[tuple[Axes, pd.DataFrame, dict]]]:
    """A panel for each network, and in it a line style for each operating point."""
    parts = table.model.str.extract(r"^(.*?)(@(?:cov)?[\d.]+)?$").fillna("")
    points = sorted(parts[1].unique())
    figure, axes = panels(parts[0].nunique(), 4, (2.9, 2.3), sharex=True, sharey=True)

    def lines() -> Iterator[tuple[Axes, pd.DataFrame, dict]]:
        for panel, (network, rows) in zip(axes, table.groupby(parts[0]), strict=True):
            for point, line in rows.groupby(parts[1]):
                number = points.index(point)
                yield (panel, line, look(number) | {"linestyle": DASHES[number % 4], "label": point or "as loaded"})
            panel.set_title(plain(network))
            panel.tick_params(labelbottom=True)
            panel.legend(loc="best")

    return figure, lines()


def risk_against_eps(board: pd.DataFrame) -> Figure:
    figure, lines = _by_network(board)
    for panel, rows, style in lines:
        panel.plot([0, *rows.eps], [100 - _numbers(rows.clean_accuracy_pct).iloc[0], *_numbers(rows.risk_pct)], **style)
        panel.fill_between(
            rows.eps, rows.risk_low_pct, rows.risk_high_pct, color=style["color"], alpha=0.15, linewidth=0
        )
        panel.set_ylim(-2, 102)
    figure.supxlabel(f"{board.norm.iloc[0]} eps")
    figure.supylabel("robust risk, %")
    return figure


def error_curves(curves: pd.DataFrame) -> Figure:
    figure, lines = _by_network(curves)
    for panel, rows, style in lines:
        panel.step(
            [*rows.eps, curves.eps.max()],
            [*rows.accepted_errors_pct, rows.accepted_errors_pct.iloc[-1]],
            where="post",
            markevery=[],
            **style,
        )
    figure.supxlabel(f"{curves.norm.iloc[0]} eps")
    figure.supylabel("accepted errors, %")
    return figure


def risk_against_threshold(table: pd.DataFrame) -> Figure:
    """table: rows of one eps, for several operating points of each network."""
    figure, (risk, errors) = panels(2, 2, (4.4, 3.4))
    for number, (network, rows) in enumerate(table.groupby(table.model.str.replace(r"@[^@]*$", "", regex=True))):
        rows = rows.assign(refused=100 - _numbers(rows.coverage_pct)).sort_values("refused")
        risk.plot(rows.refused, _numbers(rows.risk_pct), label=plain(network), **look(number))
        risk.fill_between(
            rows.refused, rows.risk_low_pct, rows.risk_high_pct, color=look(number)["color"], alpha=0.15, linewidth=0
        )
        errors.plot(rows.refused, _numbers(rows.accepted_errors_pct), **look(number))
    for panel, measure in ((risk, "robust risk"), (errors, "accepted errors")):
        panel.set(
            xlabel="the threshold, as clean inputs rejected, %",
            ylabel=f"{measure} at eps {table.eps.iloc[0]:.3g}, %",
            ylim=(0, None),
        )
    risk.legend()
    return figure


def risk_coverage(table: pd.DataFrame) -> Figure:
    """A threshold doesn't change this curve, so each network is drawn once."""
    figure, (panel,) = panels(1, 1, (8, 4.5))
    networks = table.model.str.replace(r"@[^@]*$", "", regex=True)
    for number, (network, rows) in enumerate(table.groupby(networks)):
        rows = rows[rows.model == rows.model.iloc[0]]
        panel.plot(
            rows.wanted_coverage,
            rows.selective_risk_pct,
            label=plain(network),
            linestyle=DASHES[number // 10 % 4],
            **look(number),
        )
    panel.set(xlabel="coverage, %", ylabel="errors among accepted inputs, %")
    figure.legend(loc="outside right upper")
    return figure


def success_bars(table: pd.DataFrame) -> Figure:
    """Figures 8 and 9 of the first paper. Where the table has a rejected share, it is hatched."""
    models = sorted(table.model.unique())
    figure, axes = panels(
        table.attack.nunique(), 4, (3.1 if table.attack.nunique() > 1 else 5, 1.2 + 0.2 * len(models)), sharey=True
    )
    for panel, (attack, rows) in zip(axes, table.groupby("attack"), strict=True):
        places, fooled = rows.model.map(models.index), _numbers(rows.success_pct)
        panel.barh(places, fooled, color=COLOURS[3], label="accepted and wrong")
        if "rejected_pct" in rows:
            panel.barh(
                places,
                _numbers(rows.rejected_pct),
                left=fooled,
                color="white",
                edgecolor=COLOURS[0],
                hatch="////",
                label="rejected",
            )
        panel.set(title=plain(attack), xlim=(0, 100), xlabel="inputs, %")
    axes[0].set_yticks(range(len(models)), map(plain, models))
    axes[0].set_ylim(len(models) - 0.4, -0.6)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def transfer_heat_map(cells: pd.DataFrame) -> Figure:
    side = cells.model.nunique()
    figure, axes = panels(2, 2, (2.6 + 0.16 * min(side, 60), 2.4 + 0.16 * min(side, 60)), sharey=True)
    for panel, measure in zip(axes, ("fooled", "rejected"), strict=True):
        matrix = cells.assign(share=_numbers(cells[f"{measure}_pct"])).pivot(
            index="source", columns="model", values="share"
        )
        image = panel.imshow(matrix.to_numpy(float), cmap="cividis", vmin=0, vmax=100, aspect="auto")
        panel.set_xticks(np.arange(side), map(plain, matrix.columns), rotation=90)
        panel.set(title=f"{measure}, %", xlabel="judged by")
    axes[0].set_yticks(np.arange(len(matrix)), map(plain, matrix.index))
    axes[0].set_ylabel("examples made for")
    figure.colorbar(image, ax=axes, shrink=0.8)
    return figure
