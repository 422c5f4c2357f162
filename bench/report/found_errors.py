"""Every accepted error of a run, whichever attack or transfer found it."""

import pandas as pd

from rejectbench.bench.report.stored import Run

TRANSFER = "transfer"
_EXAMPLE_KEY = ["model", "attack", "goal", "index", "target", "eps"]


def find_attack_errors(run: Run) -> pd.DataFrame:
    """Return `model`, `index`, `source`, and the smallest `distance` in the run's norm that this attack reached."""
    errors = _select_errors(run).rename(columns={"attack": "source"})
    return errors.groupby(["model", "index", "source"], as_index=False).distance.min()


def find_transfer_errors(run: Run) -> pd.DataFrame:
    """Return the same columns for other models' adversarial examples, with the source "transfer"."""
    transfers, errors = run.frames["transfers"], _select_errors(run)
    frames = [errors[["model", "index", "distance"]][:0].assign(source=TRANSFER)]  # sets the dtypes
    if len(transfers):
        key_types = {"target": float, "eps": float}
        examples = transfers.astype(key_types).merge(
            errors[[*_EXAMPLE_KEY, "distance"]].astype(key_types), on=_EXAMPLE_KEY
        )
        for model in run.records.model.unique():
            predictions = examples[f"on {model}"]
            is_error = (predictions >= 0) & (predictions != examples.label) & (examples.model != model)
            distances = examples.distance[is_error].groupby(examples["index"]).min()
            frames.append(distances.reset_index().assign(model=model, source=TRANSFER))
    return pd.concat(frames, ignore_index=True)


def _select_errors(run: Run) -> pd.DataFrame:
    records, norm = run.records, run.manifest["norm"]
    errors = records[(records.outcome == "fooled") & (records.goal != "rubbish")]
    return errors.assign(distance=errors[norm])
