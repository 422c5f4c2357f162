"""How well confidence tells test inputs from foreign and ambiguous ones."""

import numpy as np
import pandas as pd

from rejectbench.bench.report.attack_tables import summarise
from rejectbench.bench.report.statistics import percent, rate
from rejectbench.bench.report.stored import Run

FOREIGN = ("fashion", "noise")
COVERAGES = (99, 95, 90, 85)


def has_other_sets(run: Run) -> bool:
    return bool((run.answers.set != "test").any())


def scores(run: Run, measure: str = "confidence") -> dict[tuple[str, str], np.ndarray]:
    """By (model, set). A NaN counts against the model: lowest on test inputs, highest on the others.

    "ood_confidence" is the acceptance score for a rule with no separate condition for out-of-distribution inputs.
    """
    values = (
        run.answers[measure].fillna(run.answers.confidence) if measure == "ood_confidence" else run.answers[measure]
    )
    return {
        (model, name): np.nan_to_num(
            group.to_numpy(), nan=-1e300 if name == "test" else 1e300, neginf=-1e300, posinf=1e300
        )
        for (model, name), group in values.groupby([run.answers.model, run.answers.set])
    }


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive scores above a negative, a tie counting half."""
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    true, false = (
        len(values) - np.searchsorted(np.sort(values), positives, "left") for values in (positives, negatives)
    )
    return float((true / (true + false)).mean())


def level_for(test: np.ndarray, coverage_pct: float) -> float:
    """The highest threshold that accepts at least this share of `test`."""
    return float(np.sort(test)[::-1][int(np.ceil(coverage_pct / 100 * len(test) - 1e-9)) - 1])


def detection(run: Run) -> pd.DataFrame:
    """Test inputs are the positive class throughout. FPR95 is the share of foreign inputs accepted at 95% TPR."""
    by_set, rows = scores(run), []
    for (model, name), foreign in by_set.items():
        if name in FOREIGN and (test := by_set.get((model, "test"))) is not None:
            rows.append(
                {
                    "model": model,
                    "positive_class": "test",
                    "negative_class": run.manifest["sets"][name]["title"],
                    "positives": len(test),
                    "negatives": len(foreign),
                    "auroc": auroc(test, foreign),
                    "aupr": average_precision(test, foreign),
                    **rate("fpr95", int((foreign >= level_for(test, 95)).sum()), len(foreign)),
                }
            )
    return pd.DataFrame(rows)


def equal_coverage(run: Run) -> pd.DataFrame:
    """The share of each set that the acceptance score rejects, where it accepts a given share of test inputs."""
    by_set = scores(run)
    rows = [
        {"model": model, "set": run.manifest["sets"][name]["title"], "inputs": len(values)}
        | {
            f"rejected at coverage {c}_pct": 100 * (values < level_for(by_set[model, "test"], c)).mean()
            for c in COVERAGES
        }
        for (model, name), values in by_set.items()
        if name != "test" and (model, "test") in by_set
    ]
    return pd.DataFrame(rows)


def screening(run: Run) -> pd.DataFrame:
    """Each model's own reject rule on each set. An ambiguous image counts once, by the share of its labels met."""

    def summary(answers: pd.DataFrame) -> dict:
        accepted, labelled = answers[answers.prediction >= 0], answers.set.iloc[0] not in FOREIGN
        return {
            "data": run.manifest["sets"][answers.set.iloc[0]]["title"],
            "inputs": len(answers),
            "raw_accuracy_pct": 100 * answers.agreement.mean() if labelled else np.nan,
            "accuracy_after_rejection_pct": percent(accepted.agreement.sum(), len(accepted)) if labelled else np.nan,
            "rejected": len(answers) - len(accepted),
            **rate("rejected", len(answers) - len(accepted), len(answers)),
        }

    return summarise(run.answers, ["model", "set"], summary)


def separation(run: Run) -> pd.DataFrame:
    """AUROCs for the second paper's two claims: SNR tells clean from ambiguous, confidence ambiguous from foreign."""
    confidence, snr = scores(run, "ood_confidence"), scores(run, "snr_log_odds")
    rows = [
        {
            "model": model,
            "ambiguous_set": run.manifest["sets"]["ambiguous"]["title"],
            "snr_clean_vs_ambiguous_auroc": auroc(snr[model, "test"], snr[model, "ambiguous"]),
            "confidence_clean_vs_ambiguous_auroc": auroc(confidence[model, "test"], ambiguous),
            "confidence_ambiguous_vs_fashion_auroc": auroc(ambiguous, confidence[model, "fashion"]),
        }
        for (model, name), ambiguous in confidence.items()
        if name == "ambiguous" and {(model, "test"), (model, "fashion")} <= confidence.keys()
    ]
    return pd.DataFrame(rows)


def risk_coverage(run: Run) -> pd.DataFrame:
    """The error rate among the most confident test inputs."""
    rows = []
    for model, answers in run.answers[run.answers.set == "test"].groupby("model"):
        confidence, wrong = answers.confidence.fillna(np.inf).to_numpy(), 1 - answers.agreement.to_numpy()
        for coverage in (50, 60, 70, 80, 85, 90, 92, 94, 96, 98, 99, 100):
            kept = confidence >= level_for(confidence, coverage)
            rows.append((model, coverage, int(kept.sum()), int(wrong[kept].sum()), 100 * wrong[kept].mean()))
    return pd.DataFrame(rows, columns=["model", "wanted_coverage", "accepted", "wrong", "selective_risk_pct"])
