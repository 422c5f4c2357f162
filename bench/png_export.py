"""A run's adversarial inputs as 8-bit PNG files that are still adversarial."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from rejectbench.attacks.quantization import find_quantized_examples
from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.evidence import Evidence, iterate_evidence, iterate_goals, list_evidence_names
from rejectbench.bench.harness.model import Model
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.text import to_csv
from rejectbench.errors import BadInput
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.output_directory import check_writable, compute_sha256, get_committed_path, open_transaction

INDEX_FILE = "images.csv"
_HASH_FILE = ".rejectbench-images.json"  # tells the exported files from the user's
_COLUMNS = ["model", "attack", "goal", "index", "target", "eps", "outcome", "file", "holds_after_rounding"]


def check_png_export(directory: Path, run: Run) -> None:
    shape = run.manifest["data"]["shape"]
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise BadInput(f"Inputs of shape {shape} can't be saved as PNG.")
    stems = {Path(name).stem for name in list_evidence_names(run)}
    names = [path.name for path in directory.glob("*.png") if path.stem.rpartition("-")[0] in stems]
    check_writable(directory, [INDEX_FILE, *names], _list_owned_names(directory))


def export_pngs(
    directory: Path, run_directory: Path, run: Run, models: list[Model], data: Dataset, device: torch.device
) -> pd.DataFrame:
    """Write the images and their index, and return the index."""
    models_by_name, tables = {model.name: model for model in models}, []
    with open_transaction(directory, _list_owned_names) as transaction, fork_seeded_rng(0, device):
        for evidence in iterate_evidence(run_directory, run, data):
            images, holds = _quantize_evidence(evidence, models_by_name[evidence.records.model.iloc[0]], data, device)
            # An example that was carried to a larger eps is quantized for each, so each record has its own file.
            names = [f"{Path(evidence.name).stem}-{position}.png" for position in range(len(images))]
            for name, image in zip(names, images, strict=True):
                transaction.write_file(name, _encode_png(image))
            tables.append(evidence.records.assign(file=names, holds_after_rounding=np.where(holds, "yes", "no")))
        index = (pd.concat(tables) if tables else pd.DataFrame()).reindex(columns=_COLUMNS).astype({"target": "Int64"})
        transaction.write_file(INDEX_FILE, to_csv(index).encode())
        transaction.write_file(_HASH_FILE, json.dumps(transaction.sha256).encode())
        transaction.delete_other_files()
    return index


def _quantize_evidence(
    evidence: Evidence, model: Model, data: Dataset, device: torch.device
) -> tuple[Tensor, np.ndarray]:
    """Return uint8 images, and whether the unmodified model gives each its recorded outcome."""
    images, holds = torch.empty(evidence.adv_inputs.shape, dtype=torch.uint8), np.zeros(len(evidence.records), bool)
    for positions, x, goal in iterate_goals(evidence.records, data, device):
        quantized = find_quantized_examples(model.executor(device), x, evidence.adv_inputs[positions].to(device), goal)
        outcomes = model.judge(device)(x, to_float_inputs(quantized), goal).outcomes
        images[positions], holds[positions] = quantized.cpu(), evidence.records.outcome.iloc[positions] == outcomes
    return images, holds


def _encode_png(image: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def _list_owned_names(directory: Path) -> set[str]:
    """Return the exported files that are unchanged."""
    hash_path = get_committed_path(directory, _HASH_FILE)
    hashes = json.loads(hash_path.read_text()) if hash_path.is_file() else {}
    paths = {name: get_committed_path(directory, name) for name in hashes}
    return {_HASH_FILE} | {
        name for name, path in paths.items() if path.is_file() and compute_sha256(path.read_bytes()) == hashes[name]
    }
