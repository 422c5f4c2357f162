"""Comparing two runs input by input, with one exact paired test for each model and measure."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd

from rejectbench.bench.report.flags import ADVICE, TRANSFER_FLAG, flag_evidence
from rejectbench.bench.report.input_losses import Cell, Measure, compute_cells
from rejectbench.bench.report.statistics import sign_test
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.tables import build_tables
from rejectbench.errors import BadInput

ALPHA = 0.05
# The levels are fixed: a correction for the number of changed measures would let more harm raise the bar.
_SECONDARY_ALPHA = 0.01
_PRIMARY_MEASURES = (Measure.RISK, Measure.ACCEPTED_ERRORS)
_DISTANCE_NOISE = 0.05  # distances closer than this fraction count as equal
_FIGURES_OF_MERIT = ("detection", "separation", "screening", "equal_coverage", "moons")
_CHANGE_COLUMNS = ["model", "measure", "cell", "inputs", "base", "new", "worse", "better", "p", "verdict"]


@dataclass(frozen=True)
class Comparison:
    # One row for each model and measure in which an input changed. `cell`, `base` and `new` are those of the cell
    # that changed most; `worse` and `better` list inputs.
    changes: pd.DataFrame
    cells: int
    fewest_inputs: int
    new_models: list[str]
    missing_models: list[str]
    new_flags: list[tuple[str, str, str]]  # model, flag, advice
    figures: pd.DataFrame  # derived numbers that moved; their inputs are among the tested cells
    notes: list[str]

    @property
    def regressed(self) -> bool:
        return bool((self.changes.verdict == "worse").any() or self.missing_models or self.new_flags)


def compare_runs(base: Run, new: Run, tolerance: float = 0.0) -> Comparison:
    """tolerance: a significant drop of no more than this passes. Raises `BadInput` if the runs can't be compared."""
    if not 0 <= tolerance <= 100:
        raise BadInput(f"The threshold is in percentage points, from 0 to 100, not {tolerance}.")
    _check_comparable(base, new)
    old_models, new_models = set(base.manifest["models"]), set(new.manifest["models"])
    missing_models = old_models - new_models | set(base.records.model) - set(new.records.model)
    newly_attacked = set(new.records.model) - set(base.records.model)
    models, attacks = old_models - missing_models, list(base.manifest["attacks"])
    before, after = (
        {k: v for k, v in compute_cells(run, base.manifest).items() if k[0] in models} for run in (base, new)
    )
    for key in sorted(before.keys() ^ after.keys()):
        if key in before or key[0] not in newly_attacked:
            raise BadInput(f"These runs can't be compared: only one has '{key[1]} {key[2]}' for {key[0]}.")
    rows = [
        compare_measure(model, measure, {key[2]: (before[key], after[key]) for key in keys}, tolerance)
        for (model, measure), keys in groupby(sorted(before), key=lambda key: key[:2])
    ]
    changes = pd.DataFrame([row for row in rows if row["worse"] or row["better"]], columns=_CHANGE_COLUMNS)
    notes = [f"The attack {name} is new, and isn't compared." for name in new.manifest["attacks"].keys() - attacks]
    versions = {name: [run.manifest["attacks"][name]["version"] for run in (base, new)] for name in attacks}
    changed_attacks = [name for name, (old, now) in versions.items() if old != now]
    _check_attacks_not_weaker(base, new, changes, bool(changed_attacks))
    if changed_attacks:
        notes.append(f"These attacks have another version in the new run: {', '.join(changed_attacks)}.")
    new_flags = _new_flags(base, new, models)
    # Transfers depend on the other models, so they never decide a model's verdict.
    notes += [f"{model}: {advice}" for model, flag, advice in new_flags if flag == TRANSFER_FLAG]
    return Comparison(
        changes=changes,
        cells=len(before),
        fewest_inputs=min((len(cell.losses) for cell in before.values()), default=0),
        new_models=sorted(new_models - old_models),
        missing_models=sorted(missing_models),
        new_flags=[entry for entry in new_flags if entry[1] != TRANSFER_FLAG],
        figures=pd.DataFrame(_moved_figures(base, new), columns=["table", "row", "figure", "base", "new"]),
        notes=sorted(notes),
    )


def compare_measure(model: str, measure: Measure, cells: dict[str, tuple[Cell, Cell]], tolerance: float) -> dict:
    """Test each input once, by its total change over `cells`. No increase of a loss can weaken the verdict."""
    changes = {}
    for description, (base, new) in cells.items():
        if not base.losses.index.equals(new.losses.index):
            raise BadInput(f"These runs can't be compared: {model} has other inputs for '{measure} {description}'.")
        is_distance = measure == Measure.DISTANCE
        changes[description] = (
            _compute_relative_loss(-base.losses, -new.losses) if is_distance else new.losses - base.losses
        )
    totals = pd.concat(changes.values()).groupby(level=0).sum().round(9)
    worse, better = totals.index[totals > 0].tolist(), totals.index[totals < 0].tolist()
    drops = pd.Series({description: 100 * change.mean() for description, change in changes.items()})
    if _is_significant(measure, len(worse), len(better)):
        is_tolerated = drops.max() <= tolerance + 1e-9 and tolerance > 0
        verdict = "lost certificates" if measure == Measure.UNCERTIFIED else "tolerated" if is_tolerated else "worse"
    else:
        verdict = "better" if _is_significant(measure, len(better), len(worse)) else "can't tell"
    shown = drops.idxmax() if len(worse) >= len(better) else drops.idxmin()
    p_value = sign_test(max(len(worse), len(better)), min(len(worse), len(better)))
    base_value, new_value = (cell.value for cell in cells[shown])
    values = (model, measure, shown, len(totals), base_value, new_value, worse, better, p_value, verdict)
    return dict(zip(_CHANGE_COLUMNS, values, strict=True))


def _compute_relative_loss(base: pd.Series, new: pd.Series) -> pd.Series:
    """Return the fraction of each distance that was lost, within [-1, 1]. A failed attack's distance is infinite."""
    lost = (1 - new / base).fillna(0).clip(lower=-1)
    return lost.where(lost.abs() > _DISTANCE_NOISE, 0)


def _is_significant(measure: Measure, wins: int, losses: int) -> bool:
    return sign_test(wins, losses) <= (ALPHA if measure in _PRIMARY_MEASURES or not losses else _SECONDARY_ALPHA)


def _check_comparable(base: Run, new: Run) -> None:
    def check_equal(cause: str, base_value: object, new_value: object) -> None:
        if base_value != new_value:
            shown = f" ({base_value} in the base run, {new_value} in the new one)"
            raise BadInput(
                f"These runs can't be compared: {cause}{shown * (len(shown) < 240)}. Run both with the same options."
            )

    old, now = base.manifest, new.manifest
    for name, attack in old["attacks"].items():
        check_equal(f"the new run lacks the attack {name}", "run", "run" if name in now["attacks"] else "absent")
        for setting in ("norm", "eps", "settings", "inputs", "rubbish_inputs"):
            check_equal(f"{name} has other {setting.replace('_', ' ')}", attack[setting], now["attacks"][name][setting])
        if attack["source_hash"] != now["attacks"][name]["source_hash"]:
            raise BadInput(
                f"These runs can't be compared: the files of the plug-in attack {name} differ, so it may be weaker. "
                "Run the base again with the new files."
            )
    for name, inputs in old["sets"].items():
        for setting in ("inputs", "hash"):
            check_equal(f"the {name} data differs", inputs[setting], now["sets"].get(name, {}).get(setting))
    for which, run in (("base", base), ("new", new)):
        if run.manifest["failed_jobs"]:
            raise BadInput(
                f"These runs can't be compared: in the {which} run a job failed: {run.manifest['failed_jobs'][0]}"
            )


def _check_attacks_not_weaker(base: Run, new: Run, changes: pd.DataFrame, has_new_versions: bool) -> None:
    """An unchanged model can't get more robust, so if it seems to, an attack got weaker."""
    is_attack_measure = changes.measure.isin(
        [*_PRIMARY_MEASURES, Measure.FORCED_REJECTIONS, Measure.ATTACK_SUCCESSES, Measure.DISTANCE, Measure.RUBBISH]
    )
    for model in changes.model[(changes.verdict == "better") & is_attack_measure].unique():
        old, now = base.manifest["models"][model], new.manifest["models"][model]
        has_same_predictions = (
            not changes.measure[changes.model == model].isin([Measure.CLEAN_REJECTIONS, Measure.CLEAN_ERRORS]).any()
        )
        thresholds = [np.ravel(entry["threshold"] or 0) for entry in (old, now)]
        has_same_threshold = len(thresholds[0]) == len(thresholds[1]) and np.allclose(
            thresholds[0], thresholds[1], rtol=1e-4
        )
        has_same_operations = old["operations"] is not None and old["operations"] == now["operations"]
        has_same_seed = base.manifest["seed"] == new.manifest["seed"]
        is_unchanged = old["weights"] == now["weights"] and has_same_threshold and has_same_predictions
        if is_unchanged and (has_new_versions or (has_same_operations and has_same_seed)):
            raise BadInput(
                f"These runs can't be compared: the attacks changed, and are weaker on the unchanged {model}."
            )


def _new_flags(base: Run, new: Run, models: set[str]) -> list[tuple[str, str, str]]:
    """A flag that rests on a few inputs comes and goes by chance, so it is new only if the base had no sign of it."""
    earlier = {(row.model, row.flag): row.count for row in flag_evidence(base).itertuples()}
    return [
        (row.model, row.flag, ADVICE[row.flag])
        for row in flag_evidence(new).itertuples()
        if row.model in models
        and row.count >= row.needed + _by_chance(row.flag)
        and 4 * earlier.get((row.model, row.flag), 0) < row.count
    ]


def _by_chance(flag: str) -> int:
    """How many more inputs than its threshold a flag can gain from another seed alone."""
    return 2 if flag.endswith("wins") or flag == "still improving" else 0


def _moved_figures(base: Run, new: Run) -> Iterator[tuple]:
    before, after = build_tables(base, _FIGURES_OF_MERIT), build_tables(new, _FIGURES_OF_MERIT)
    for name in sorted(before.keys() & after.keys()):
        keys = [column for column in before[name] if not pd.api.types.is_numeric_dtype(before[name][column])]
        for row in before[name].merge(after[name], on=keys, suffixes=("", " new")).to_dict("records"):
            for figure in before[name]:
                is_shown = isinstance(row[figure], float) and not figure.endswith(("low_pct", "high_pct"))
                if is_shown and abs(row[f"{figure} new"] - row[figure]) > (0.1 if figure.endswith("_pct") else 0.001):
                    yield name, ", ".join(row[key] for key in keys), figure, row[figure], row[f"{figure} new"]
