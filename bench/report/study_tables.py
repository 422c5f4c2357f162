"""The tables of the papers' studies."""

import numpy as np
import pandas as pd

from rejectbench.bench.report.attack_tables import summarise
from rejectbench.bench.report.leaderboard import at_risk
from rejectbench.bench.report.statistics import percent, rate
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.uncertainty import auroc
from rejectbench.models.classifier import REJECT


def variant_accuracy(run: Run) -> pd.DataFrame:
    """Without rejection, on the whole test set."""
    inputs = int(run.frames["lambda_eval"].inputs.iloc[0])

    def summary(mistakes: pd.DataFrame) -> dict:
        return {"inputs": inputs, "right": inputs - len(mistakes), **rate("accuracy", inputs - len(mistakes), inputs)}

    return summarise(run.frames["mistakes"], ["model"], summary)


def negatives(run: Run) -> pd.DataFrame:
    """A digit is handled right when it is accepted as its label, anything else when it is rejected."""

    def summary(rows: pd.DataFrame) -> dict:
        right, inputs = int(rows.right.sum()), int(rows.inputs.sum())
        return {"inputs": inputs, "right": right, **rate("right", right, inputs)}

    return summarise(run.frames["rules"], ["model", "rule", "set"], summary)


def seeds(run: Run) -> pd.DataFrame:
    def summary(examples: pd.DataFrame) -> dict:
        fooled = int(((examples.answer >= 0) & (examples.answer != examples.label)).sum())
        rejected = percent((examples.answer == REJECT).sum(), len(examples))
        return {
            "examples": len(examples),
            "fooled": fooled,
            **rate("fooled", fooled, len(examples)),
            "rejected_pct": rejected,
        }

    return summarise(run.frames["seeds"], ["model", "judged_by"], summary)


def thresholds(run: Run) -> pd.DataFrame:
    def summary(records: pd.DataFrame) -> dict:
        return {
            "inputs": len(records),
            "coverage_pct": percent((records.clean_prediction >= 0).sum(), len(records)),
            "accepted_errors_pct": percent((records.outcome == "fooled").sum(), len(records)),
            **rate("risk", int(at_risk(records).sum()), len(records), (records.outcome == "error").any()),
        }

    return summarise(run.frames["thresholds"], ["model", "eps"], summary)


def moons(run: Run) -> pd.DataFrame:
    """distance_correlation: Pearson's r between distances in the input and in the hidden space, over all pairs."""

    def summary(points: pd.DataFrame) -> dict:
        test, far = points[points.kind == "test"], points[points.kind == "far"]
        both = pd.concat([test, far])
        correlations = [
            np.corrcoef(_distances(both[["x", "y"]]), _distances(both[[f"u{c}", f"v{c}"]]))[0, 1] for c in (0, 1)
        ]
        return {
            "inputs": len(test),
            **rate("accuracy", int((test.answer == test.label).sum()), len(test)),
            "distance_correlation": float(np.mean(correlations)),
            "far_points_auroc": auroc(test.confidence.to_numpy(), far.confidence.to_numpy()),
        }

    return summarise(run.frames["moons"], ["model"], summary)


def _distances(points: pd.DataFrame) -> np.ndarray:
    first, second = np.triu_indices(len(points), 1)
    return np.linalg.norm(points.to_numpy()[first] - points.to_numpy()[second], axis=1)
