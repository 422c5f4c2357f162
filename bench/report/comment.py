"""A comparison as a pull-request comment."""

import math

import pandas as pd

from rejectbench.bench.report.comparison import ALPHA, Comparison
from rejectbench.bench.report.input_losses import Measure
from rejectbench.bench.report.text import folded, markdown_text, to_markdown

_MOST_ROWS, _MOST_INPUTS = 40, 20  # GitHub cuts a comment off at 65,536 characters
_ORDER = {"worse": 0, "tolerated": 1, "lost certificates": 2, "better": 3, "can't tell": 4}


def comment(comparison: Comparison) -> str:
    changes = comparison.changes.assign(order=comparison.changes.verdict.map(_ORDER))
    changes = changes.sort_values(["order", "p", "model", "measure"])
    clear, unclear = changes[changes.verdict != "can't tell"], changes[changes.verdict == "can't tell"]
    parts = [_verdict(comparison)]
    if len(clear):
        parts.append(_table(_rows(clear)))
    parts += [
        f"- **New flag** on {markdown_text(model)}: {flag}. {markdown_text(advice)}"
        for model, flag, advice in comparison.new_flags
    ]
    for title, names in (("New models", comparison.new_models), ("Missing models", comparison.missing_models)):
        if names:
            parts.append(f"**{title}:** {', '.join(map(markdown_text, names))}")
    parts += [*_power(comparison, len(unclear)), *map(markdown_text, comparison.notes)]
    if len(unclear):
        parts.append(folded(f"{len(unclear)} changes within noise", _table(_rows(unclear))))
    if len(changes):
        flips = changes[["model", "measure"]].assign(
            worse=changes.worse.map(_listed), better=changes.better.map(_listed)
        )
        parts.append(folded("Which inputs flipped", _table(flips)))
    if len(comparison.figures):
        parts.append(folded("Other figures that moved", _table(comparison.figures)))
    return "\n\n".join(part.rstrip() for part in parts)


def _verdict(comparison: Comparison) -> str:
    if not comparison.regressed:
        changed = f"{len(comparison.changes)} measures changed" if len(comparison.changes) else "no input changed"
        return (
            f"## rejectbench: PASS, no regression\n\n{comparison.cells} cells were compared input by input; {changed}."
        )
    worse = comparison.changes[comparison.changes.verdict == "worse"]
    reasons = {
        "lost coverage": (worse.measure == Measure.CLEAN_REJECTIONS).any(),
        "lost accuracy": (worse.measure == Measure.CLEAN_ERRORS).any(),
        "lost robustness": (~worse.measure.isin([Measure.CLEAN_REJECTIONS, Measure.CLEAN_ERRORS])).any(),
        "a missing model": comparison.missing_models,
        "a new reliability flag": comparison.new_flags,
    }
    return f"## rejectbench: FAIL, {', '.join(reason for reason, holds in reasons.items() if holds)}"


def _power(comparison: Comparison, unclear: int) -> list[str]:
    """What a pass doesn't rule out."""
    flips, inputs = math.ceil(-math.log2(ALPHA)), comparison.fewest_inputs
    if not inputs or (not unclear and inputs >= 4 * flips):
        return []
    return [
        f"The sample is too small to tell a small change from noise. A measure needs {flips} inputs to get worse, "
        f"and more if some get better; the smallest cell has {inputs} inputs. Raise `--samples` to see smaller drops."
    ]


def _rows(changes: pd.DataFrame) -> pd.DataFrame:
    is_distance = changes.measure == Measure.DISTANCE
    shown = {
        side: [
            f"{value:.4g}" if distance else f"{value:.2f}%"
            for value, distance in zip(changes[side], is_distance, strict=True)
        ]
        for side in ("base", "new")
    }
    rows = changes.assign(
        **shown, worse=changes.worse.map(len), better=changes.better.map(len), p=changes.p.map("{:.2g}".format)
    )
    return rows[["verdict", "model", "measure", "cell", "base", "new", "inputs", "worse", "better", "p"]]


def _table(rows: pd.DataFrame) -> str:
    more = f"\n...and {len(rows) - _MOST_ROWS} more.\n" if len(rows) > _MOST_ROWS else ""
    return to_markdown(rows[:_MOST_ROWS]) + more


def _listed(inputs: list[int | str]) -> str:
    more = f" and {len(inputs) - _MOST_INPUTS} more" if len(inputs) > _MOST_INPUTS else ""
    return ", ".join(map(str, inputs[:_MOST_INPUTS])) + more
