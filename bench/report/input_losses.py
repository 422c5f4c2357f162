"""What `compare` measures: for each model and cell, one loss for each input, where more is worse."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rejectbench.bench.report import uncertainty
from rejectbench.bench.report.leaderboard import compute_input_results
from rejectbench.bench.report.stored import Run


class Measure(StrEnum):
    RISK = "robust risk"
    ACCEPTED_ERRORS = "accepted errors"
    FORCED_REJECTIONS = "forced rejections"
    ATTACK_SUCCESSES = "attack successes"
    DISTANCE = "distance"
    RUBBISH = "rubbish accepted"
    CLEAN_REJECTIONS = "clean inputs rejected"
    CLEAN_ERRORS = "clean inputs not right"
    OOD_ACCEPTANCE = "out-of-distribution inputs accepted"
    AMBIGUOUS_ACCEPTANCE = "ambiguous inputs accepted"
    AMBIGUOUS_ERRORS = "ambiguous inputs not right"
    UNCERTIFIED = "inputs not certified"


class Cell(NamedTuple):
    """One measure under one attack, eps or set.

    losses: by input; a negated distance, or else a number in [0, 1].
    value: as the report gives it; a median distance, or else a percentage.
    """

    losses: pd.Series
    value: float


def compute_cells(run: Run, base_manifest: dict[str, Any]) -> dict[tuple[str, Measure, str], Cell]:
    """Return the cells by model, measure and description.

    They count only the attacks, sets and eps values of `base_manifest`, and no transfers.
    """
    records = run.records[run.records.attack.isin(base_manifest["attacks"])]
    answers = run.answers[run.answers.set.isin(base_manifest["sets"])]
    manifest = run.manifest | {key: base_manifest[key] for key in ("attacks", "norm", "eps")}
    run = Run(manifest, run.frames | {"records": records, "answers": answers})
    entries = [*_iterate_leaderboard_cells(run), *_iterate_attack_cells(run), *_iterate_clean_cells(run)]
    return {(model, measure, description): cell for model, measure, description, cell in entries}


def _create_rate_cell(losses: pd.Series, counted: pd.Series | None = None) -> Cell:
    """counted: the values whose mean the report gives, where that leaves some inputs out."""
    return Cell(losses.astype(float), 100 * (losses if counted is None else counted).astype(float).mean())


def _iterate_leaderboard_cells(run: Run) -> Iterator[tuple[str, Measure, str, Cell]]:
    for (model, eps), inputs in compute_input_results(run, with_transfers=False).groupby(["model", "eps"]):
        inputs, description = inputs.set_index("index"), f"at {eps:.6g}"
        yield model, Measure.RISK, description, _create_rate_cell(inputs.is_at_risk | inputs.has_failed)
        yield model, Measure.ACCEPTED_ERRORS, description, _create_rate_cell(inputs.is_error | inputs.has_failed)
        yield model, Measure.UNCERTIFIED, description, _create_rate_cell(inputs.proved != 1)


def _iterate_attack_cells(run: Run) -> Iterator[tuple[str, Measure, str, Cell]]:
    for (model, attack, goal, eps), records in run.records.groupby(["model", "attack", "goal", "eps"], dropna=False):
        records, description = records.set_index("index"), attack if pd.isna(eps) else f"{attack} at {eps:.6g}"
        is_correct = records.clean_prediction == records.label
        is_success = records.outcome.isin(["rejected" if goal == "reject" else "fooled", "error"])
        if goal == "reject":
            # An input that stops being right leaves the report's rate, but must not look like an improvement.
            yield (
                model,
                Measure.FORCED_REJECTIONS,
                description,
                _create_rate_cell(is_success | ~is_correct, is_success[is_correct]),
            )
            continue
        losses = is_success.groupby("index").mean()
        if goal == "rubbish":
            yield model, Measure.RUBBISH, description, _create_rate_cell(losses)
            continue
        counted = is_success[is_correct | (records.clean_prediction < 0)].groupby("index").max()
        yield model, Measure.ATTACK_SUCCESSES, f"{goal} {description}", _create_rate_cell(losses, counted)
        if pd.isna(eps):
            distances = records.l2.where(records.norm == "l2", records.linf).where(records.outcome == "fooled", np.inf)
            nearest = distances.mask(records.outcome == "error", 0).groupby("index").min()
            yield model, Measure.DISTANCE, f"{goal} {description}", Cell(-nearest, nearest.median())


def _iterate_clean_cells(run: Run) -> Iterator[tuple[str, Measure, str, Cell]]:
    scores = {"acceptance score": uncertainty.scores(run), "SNR": uncertainty.scores(run, "snr_log_odds")}
    for (model, name), answers in run.answers.groupby(["model", "set"]):
        answers = answers.set_index("index")
        if name == "test":
            yield model, Measure.CLEAN_REJECTIONS, "", _create_rate_cell(answers.prediction < 0)
            yield model, Measure.CLEAN_ERRORS, "", _create_rate_cell(answers.prediction != answers.label)
            continue
        is_ambiguous = name == "ambiguous"
        measure = Measure.AMBIGUOUS_ACCEPTANCE if is_ambiguous else Measure.OOD_ACCEPTANCE
        # A measure can span several sets, whose inputs differ.
        inputs = answers.index if is_ambiguous else pd.Index([f"{name} {index}" for index in answers.index])
        yield model, measure, name, _create_rate_cell(pd.Series(answers.prediction.to_numpy() >= 0, inputs))
        for score_name in scores if is_ambiguous else ["acceptance score"]:
            values = scores[score_name]
            is_accepted = values[model, name] >= uncertainty.level_for(values[model, "test"], 95)
            yield (
                model,
                measure,
                f"{name}, by {score_name} at 95% TPR",
                _create_rate_cell(pd.Series(is_accepted, inputs)),
            )
        if is_ambiguous:
            yield model, Measure.AMBIGUOUS_ERRORS, "", _create_rate_cell(1 - answers.agreement)
