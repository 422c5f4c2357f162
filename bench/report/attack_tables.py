"""What each attack achieved. Rates leave out inputs that were accepted and wrong before any attack."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from rejectbench.bench.report.statistics import log10_mean, percent, rate
from rejectbench.bench.report.stored import Run
from rejectbench.models.classifier import INVALID, REJECT

CELL = ["model", "attack", "norm", "eps"]


def summarise(frame: pd.DataFrame, by: list[str], summary: Callable[[pd.DataFrame], dict]) -> pd.DataFrame:
    """One row for each group, sorted by name."""
    groups = frame.groupby(by, dropna=False)
    return pd.DataFrame([dict(zip(by, key, strict=True)) | summary(group) for key, group in groups])


def attackable(records: pd.DataFrame) -> pd.DataFrame:
    return records[~((records.clean_prediction >= 0) & (records.clean_prediction != records.label))]


def distortions(fooled: pd.DataFrame) -> dict:
    return {measure: fooled[measure].mean() for measure in ("rmsd", "mad", "linf")}


def errors_in(records: pd.DataFrame) -> int:
    return int((records.outcome == "error").sum())


def targeted(run: Run) -> pd.DataFrame:
    def summary(records: pd.DataFrame) -> dict:
        attacked, errors = attackable(records), errors_in(records)
        inputs, fooled = attacked["index"].nunique(), attacked[attacked.outcome == "fooled"]
        clean_confidence = log10_mean(attacked.drop_duplicates("index").clean_log10_confidence)
        return {
            "inputs": inputs,
            "fooled": fooled["index"].nunique(),
            **rate("success", fooled["index"].nunique(), inputs, errors > 0),
            "targets_reached": len(fooled),
            "msps": "error" if errors else percent(len(fooled), inputs) / 100,
            "log10_roc": clean_confidence - log10_mean(fooled.log10_confidence),
            **distortions(fooled),
            "errors": errors,
        }

    return summarise(run.records[run.records.goal == "targeted"], CELL, summary)


def untargeted(run: Run) -> pd.DataFrame:
    def summary(records: pd.DataFrame) -> dict:
        attacked, errors = attackable(records), errors_in(records)
        fooled, rejected = attacked[attacked.outcome == "fooled"], int((attacked.outcome == "rejected").sum())
        return {
            "inputs": len(attacked),
            "fooled": len(fooled),
            **rate("success", len(fooled), len(attacked), errors > 0),
            "rejected": rejected,
            "rejected_pct": "error" if errors else percent(rejected, len(attacked)),
            **distortions(fooled),
            "errors": errors,
        }

    return summarise(run.records[run.records.goal == "untargeted"], CELL, summary)


def forced_rejection(run: Run) -> pd.DataFrame:
    """Of the inputs that are accepted and right, how many an attacker can have refused."""

    def summary(records: pd.DataFrame) -> dict:
        good, errors = records[records.clean_prediction == records.label], errors_in(records)
        forced = int((good.outcome == "rejected").sum())
        return {
            "inputs": len(good),
            "forced": forced,
            **rate("forced", forced, len(good), errors > 0),
            "errors": errors,
        }

    return summarise(run.records[run.records.goal == "reject"], CELL, summary)


def rubbish(run: Run) -> pd.DataFrame:
    def summary(records: pd.DataFrame) -> dict:
        images, errors = records.drop_duplicates("index"), errors_in(records)
        raw, fooled = int((images.clean_prediction >= 0).sum()), records[records.outcome == "fooled"]
        return {
            "images": len(images),
            "raw_accepted": raw,
            "raw_accepted_pct": "error" if errors else percent(raw, len(images)),
            "attempts": len(records),
            "accepted": len(fooled),
            **rate("accepted", len(fooled), len(records), errors > 0),
            **distortions(fooled),
            "errors": errors,
        }

    return summarise(run.records[run.records.goal == "rubbish"], CELL, summary)


def nearest_errors(run: Run) -> pd.DataFrame:
    """Records of reject-aware minimum-distance attacks. `own_distance` is infinite for a failure.

    `distance` is the nearest accepted error that any attack of the run found, so that one which stalls hides none.
    """
    names = [name for name, attack in run.manifest["attacks"].items() if attack["kind"] == "minimum distance"]
    records = run.records[run.records.attack.isin(names) & (run.records.goal == "untargeted")]
    own = records.l2.where(records.norm == "l2", records.linf).where(records.outcome == "fooled", np.inf)
    errors = run.records[(run.records.outcome == "fooled") & (run.records.goal != "rubbish")]
    nearest = records[["model", "index"]].merge(
        errors.groupby(["model", "index"], as_index=False)[["l2", "linf"]].min(), how="left"
    )
    anyone = np.where(records.norm == "l2", nearest.l2, nearest.linf).astype(float)
    return records.assign(own_distance=own, distance=np.fmin(own.astype(float), anyone))


def distances(run: Run) -> pd.DataFrame:
    def summary(records: pd.DataFrame) -> dict:
        errors = errors_in(records)
        found = int(np.isfinite(records.distance).sum())
        return {
            "inputs": len(records),
            "found": found,
            "median_distance": "error" if errors else records.distance.median(),
            "errors": errors,
        }

    return summarise(nearest_errors(run), ["model", "attack", "norm"], summary)


def error_curves(run: Run) -> pd.DataFrame:
    """Accepted errors and robust risk at every eps where they change."""
    rows = []
    for (model, attack, norm), records in nearest_errors(run).groupby(["model", "attack", "norm"]):
        if errors_in(records):
            continue
        eps = np.unique([0, *records.distance[np.isfinite(records.distance)]])
        errors = np.searchsorted(np.sort(records.distance), eps, side="right")
        at_risk = np.searchsorted(
            np.sort(records.distance.mask(records.clean_prediction == REJECT, 0)), eps, side="right"
        )
        shares = {"accepted_errors_pct": 100 * errors / len(records), "risk_pct": 100 * at_risk / len(records)}
        rows.append(pd.DataFrame({"model": model, "attack": attack, "norm": norm, "eps": eps, **shares}))
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def transfer(run: Run) -> pd.DataFrame:
    """How each model answers each source's adversarial examples. A source that has none gets blanks."""
    models, rows = sorted(run.records.model.unique()), []
    by_cell = dict(list(run.frames["transfers"].fillna({"eps": -1}).groupby(["attack", "eps", "model"])))
    attacked = run.records[run.records.goal.isin(["targeted", "untargeted"])].fillna({"eps": -1})
    failures = (attacked.outcome == "error").groupby([attacked.attack, attacked.eps, attacked.model]).any()
    for (attack, eps, source), failed in failures.items():
        examples = by_cell.get((attack, eps, source))
        answers = np.empty((0, len(models))) if examples is None else examples[[f"on {m}" for m in models]].to_numpy()
        labels = np.empty((0, 1)) if examples is None else examples.label.to_numpy()[:, None]
        counts = (
            ((answers >= 0) & (answers != labels)).sum(0),
            (answers == REJECT).sum(0),
            (answers == INVALID).any(0),
        )
        for model, fooled, rejected, invalid in zip(models, *counts, strict=True):
            shares = [
                "error" if failed or invalid else percent(int(count), len(answers)) for count in (fooled, rejected)
            ]
            rows.append(
                (
                    attack,
                    np.nan if eps < 0 else eps,
                    source,
                    model,
                    len(answers),
                    fooled,
                    shares[0],
                    rejected,
                    shares[1],
                )
            )
    columns = ["attack", "eps", "source", "model", "examples", "fooled", "fooled_pct", "rejected", "rejected_pct"]
    return pd.DataFrame(rows, columns=columns)


def transfer_cell(fooled: float | str, rejected: float | str) -> str:
    """ "12.5 (40.0)": the share fooled, and in parentheses the share rejected."""
    if isinstance(fooled, str) or pd.isna(fooled):
        return fooled if isinstance(fooled, str) else ""
    return f"{fooled:.1f}" if pd.isna(rejected) else f"{fooled:.1f} ({rejected:.1f})"


def transfer_matrix(cells: pd.DataFrame) -> pd.DataFrame:
    """Sources down and judging models across, for one attack and eps."""
    text = list(map(transfer_cell, cells.fooled_pct, cells.rejected_pct))
    matrix = cells.assign(text=text).pivot(index=["source", "examples"], columns="model", values="text")
    return matrix.add_prefix("on ").rename_axis(columns=None).reset_index()
