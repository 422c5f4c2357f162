"""A run's adversarial inputs, and checking its records against them with forward passes alone."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rejectbench.attacks.goal import ANY_WRONG, NO_LABEL, Goal
from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.harness.attacking import rubbish_images, succeeded
from rejectbench.bench.harness.model import Model
from rejectbench.bench.report.stored import Run
from rejectbench.errors import BadInput
from rejectbench.hashing import compute_hash
from rejectbench.models.classifier import REJECT
from rejectbench.models.inputs import to_float_inputs
from rejectbench.output_directory import get_committed_path
from rejectbench.storage import tensor_bytes

EVIDENCE_FORMAT = 1
_GOALS = ("targeted", "untargeted", "rubbish", "reject")
_KEY = ["goal", "index", "target", "eps"]


def evidence_name(records: pd.DataFrame) -> str:
    """The file for one job's points. Users' names reach it only as letters, digits and a hash."""
    model, attack, goal, index = records[["model", "attack", "goal", "index"]].iloc[0]
    readable = re.sub(r"[^A-Za-z0-9]+", "-", f"{model} {attack}").strip("-")[:60]
    return f"evidence/{readable}-{compute_hash(model, attack, goal, int(index))[:10]}.safetensors"


def evidence_file(records: pd.DataFrame, points: Tensor) -> bytes:
    kept = records[records.point >= 0]
    rows = kept[[*_KEY, "point"]].assign(goal=kept.goal.map(_GOALS.index)).to_numpy(float)
    about = {"version": EVIDENCE_FORMAT, "model": records.model.iloc[0], "attack": records.attack.iloc[0]}
    return tensor_bytes({"rows": torch.tensor(rows), "points": points}, {"rejectbench": json.dumps(about)})


class Evidence(NamedTuple):
    """One file's records, and for each the adversarial input."""

    name: str
    records: pd.DataFrame
    adv_inputs: Tensor


def list_evidence_names(run: Run) -> list[str]:
    return [name for name in run.manifest["files"] if name.startswith("evidence/")]


def iterate_evidence(directory: Path, run: Run, data: Dataset) -> Iterator[Evidence]:
    cells = dict(list(run.records.groupby(["model", "attack"])))
    for name in list_evidence_names(run):
        cell, table, points = _read_evidence(get_committed_path(directory, name), data.shape)
        if cell in cells and len(rows := cells[cell].reset_index(names="row").merge(table, on=_KEY).set_index("row")):
            yield Evidence(name, rows, points[rows.point.tolist()])


def verify(directory: Path, run: Run, models: list[Model], data: Dataset, device: torch.device) -> pd.DataFrame:
    """For each model and attack: how many successes were claimed, and how many fail to be confirmed."""
    judges = {model.name: model.judge(device) for model in models}
    records = run.records.assign(confirmed=False, checked=False)

    def check_rows(rows: pd.DataFrame, adv_inputs: Tensor | None) -> None:
        judge = judges[rows.model.iloc[0]]
        for positions, x, goal in iterate_goals(rows, data, device):
            part, candidates = rows.iloc[positions], x if adv_inputs is None else adv_inputs[positions].to(device)
            rmsd = (candidates - x).flatten(1).square().mean(dim=1).sqrt().cpu().numpy()
            has_same_distance = np.isclose(rmsd, part.rmsd, rtol=1e-3, atol=1e-7)
            records.loc[part.index, "confirmed"] = (
                part.outcome == judge(x, candidates, goal).outcomes
            ) & has_same_distance
        records.loc[rows.index, "checked"] = True

    for _, rows, adv_inputs in iterate_evidence(directory, run, data):
        check_rows(rows, adv_inputs)
    for _, rows in records[succeeded(records) & (records.linf == 0) & ~records.checked].groupby("model"):
        check_rows(rows, None)
    claims = records[succeeded(records) | records.checked]
    counts = claims.assign(claimed=1, unconfirmed=~claims.confirmed).groupby(["model", "attack"])
    return counts[["claimed", "unconfirmed"]].sum().reset_index()


def iterate_goals(rows: pd.DataFrame, data: Dataset, device: torch.device) -> Iterator[tuple[list[int], Tensor, Goal]]:
    """For each goal and budget among `rows`, yield the rows' positions, their clean inputs and the `Goal`."""
    groups = rows.assign(position=range(len(rows))).groupby(["goal", "norm", "eps"], dropna=False)
    for (kind, norm, eps), part in groups:
        index = torch.tensor(part["index"].tolist())
        if kind == "rubbish":
            x, labels = (rubbish_images(data.shape, 0, int(index.max()) + 1)[index], torch.full_like(index, NO_LABEL))
        else:
            x, labels = to_float_inputs(data.test.x[index]), data.test.labels[index]
        targets = torch.tensor(part.target.fillna(REJECT if kind == "reject" else ANY_WRONG).tolist()).long()
        labels, targets, index = (column.to(device) for column in (labels, targets, index))
        yield part.position.tolist(), x.to(device), Goal(labels, targets, index, norm, np.inf if pd.isna(eps) else eps)


def _read_evidence(path: Path, shape: tuple[int, ...]) -> tuple[tuple[str, str], pd.DataFrame, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            about, rows, points = (
                json.loads(file.metadata()["rejectbench"]),
                file.get_tensor("rows"),
                file.get_tensor("points"),
            )
        table = pd.DataFrame(rows.numpy(), columns=[*_KEY, "point"]).astype({"goal": int, "index": int, "point": int})
        if about["version"] > EVIDENCE_FORMAT or points.shape[1:] != shape or table.point.max() >= len(points):
            raise ValueError("it doesn't fit this version or this data")
        return (
            (about["model"], about["attack"]),
            table.assign(goal=np.array(_GOALS, dtype=object)[table.goal]),
            points,
        )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
        raise BadInput(f"Can't read the evidence in {path}: {error}") from error
