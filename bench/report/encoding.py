"""The per-example tables as compressed CSV."""

import bz2
import gzip
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from rejectbench.bench.report.text import csv_text, from_csv_text

RECORD_COLUMNS = [
    "model", "attack", "goal", "index", "label", "target", "norm", "eps", "outcome", "rmsd", "mad", "linf", "l2",
    "clean_prediction", "prediction", "clean_log10_confidence", "log10_confidence", "proved", "gradient", "note",
]  # fmt: skip
ANSWER_COLUMNS = [
    "set", "index", "model", "label", "best", "agreement", "prediction", "confidence", "ood_confidence", "snr_log_odds",
]  # fmt: skip
NORMS = ("linf", "l2")
_DISTANCE_TOLERANCE = 1e-6  # the validator's: absolute, and again relative to eps
# Digits that no table shows would be most of the files' size. Other columns keep six.
_DIGITS = {"rmsd": 4, "mad": 3, "linf": 4, "l2": 4}
_MIN_SCORE_DIGITS = {"confidence": 6, "ood_confidence": 6, "snr_log_odds": 3}
_EXACT_COLUMNS = ("eps", *NORMS)
_INPUT = ["set", "index", "label"]
_TEXT_COLUMNS = ("model", "attack", "audit", "goal", "norm", "outcome", "gradient", "note", "set")


def get_file_name(frame_name: str) -> str:
    return "records.csv.gz" if frame_name == "records" else f"data/{frame_name}.csv.bz2"


def encode_frames(frames: dict[str, pd.DataFrame]) -> dict[str, bytes]:
    """Return each frame's file, by file name."""
    files = {}
    for name, frame in frames.items():
        frame = _pivot_to_wide(frame) if name == "answers" else _round_records(frame) if name == "records" else frame
        texts = {column: _map_values(frame[column].fillna(""), csv_text) for column in _TEXT_COLUMNS if column in frame}
        exact = {column: _format_exactly(frame[column]) for column in _EXACT_COLUMNS if column in frame}
        text = frame.assign(**texts, **exact).to_csv(index=False, float_format="%.6g", lineterminator="\n").encode()
        files[get_file_name(name)] = gzip.compress(text, mtime=0) if name == "records" else bz2.compress(text)
    return files


def decode_frame(name: str, content: bytes) -> pd.DataFrame:
    # A model may be called "NA" or "1". Budgets and distances are matched exactly, so Python parses them.
    text = io.BytesIO((gzip if name == "records" else bz2).decompress(content))
    dtypes = dict.fromkeys((*_TEXT_COLUMNS, *_EXACT_COLUMNS), object)
    frame = pd.read_csv(text, dtype=dtypes, keep_default_na=False, na_values=[""])
    frame = frame.astype({column: float for column in _EXACT_COLUMNS if column in frame})
    texts = {
        column: _map_values(frame[column].fillna(""), from_csv_text) for column in _TEXT_COLUMNS if column in frame
    }
    return _melt_to_long(frame) if name == "answers" else frame.assign(**texts)


def _round_records(records: pd.DataFrame) -> pd.DataFrame:
    rounded = {column: records[column].astype(float).round(3) + 0.0 for column in records if "log10_" in column}
    budgets = np.array([*sorted(records.eps.dropna().unique()), np.inf], dtype=float)
    for column, digit_count in _DIGITS.items():
        values = records[column].astype(float)
        scale = 10 ** (digit_count - 1 - np.floor(np.log10(values.clip(1e-18, 1e18))))
        if column in NORMS:
            # Up, but never past a budget that contains the example: it stays within exactly the same budgets.
            limits = budgets[np.searchsorted(budgets + _DISTANCE_TOLERANCE * (1 + budgets), values.fillna(0))]
            rounded[column] = np.minimum(np.ceil(values * scale) / scale, limits)
        else:
            rounded[column] = (values * scale).round() / scale
    return records.assign(**rounded)


def _format_exactly(values: pd.Series) -> pd.Series:
    return _map_values(values.astype(float).fillna(-1), lambda value: "" if value < 0 else repr(float(value)))


def _format_in_order(values: pd.Series, min_digit_count: int) -> pd.Series:
    """Format each value with as few digits as keep the order of all, since metrics depend on the order alone."""
    distinct = np.unique(values.dropna().to_numpy(float))
    digit_counts, texts = np.full(len(distinct), min_digit_count), np.empty(len(distinct), dtype=object)
    rounded, pending = np.empty(len(distinct)), np.arange(len(distinct))
    while len(pending):
        pairs = zip(distinct[pending].tolist(), digit_counts[pending].tolist(), strict=True)
        texts[pending] = [f"{value:.{digit_count}g}" for value, digit_count in pairs]
        rounded[pending] = texts[pending].astype(float)
        (collisions,) = np.nonzero(rounded[1:] <= rounded[:-1])
        pending = np.union1d(collisions, collisions + 1)
        digit_counts[pending] += 1
    return values.map(pd.Series(texts, distinct, dtype=object))


def _pivot_to_wide(answers: pd.DataFrame) -> pd.DataFrame:
    """One row for each input, with columns such as "confidence of MODEL". That halves the largest file."""
    wide = answers.pivot(index=_INPUT, columns="model").dropna(axis=1, how="all")
    columns = {
        f"{measure} of {model}": _format_in_order(values, _MIN_SCORE_DIGITS[measure])
        if measure in _MIN_SCORE_DIGITS
        else values
        for (measure, model), values in wide.items()
    }
    return pd.DataFrame(columns, index=wide.index).reset_index()


def _melt_to_long(wide: pd.DataFrame) -> pd.DataFrame:
    measures = [column for column in ANSWER_COLUMNS if column not in (*_INPUT, "model")]
    models = [column.removeprefix("best of ") for column in wide if column.startswith("best of ")]
    parts = [
        wide[_INPUT].assign(model=model, **{name: wide.get(f"{name} of {model}", np.nan) for name in measures})
        for model in models
    ]
    answers = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=ANSWER_COLUMNS)
    return answers.dropna(subset="best").astype({"best": int, "prediction": int})  # a failed job leaves blanks


def _map_values(column: pd.Series, function: Callable[[Any], str]) -> pd.Series:
    return column.map({value: function(value) for value in column.unique()}).astype(object)
