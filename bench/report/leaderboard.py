"""The leaderboard, by robust risk: the share of inputs that aren't right, or can be made accepted and wrong."""

import numpy as np
import pandas as pd

from rejectbench.bench.report.attack_tables import summarise
from rejectbench.bench.report.flags import audits
from rejectbench.bench.report.found_errors import find_attack_errors, find_transfer_errors
from rejectbench.bench.report.statistics import percent, rate
from rejectbench.bench.report.stored import Run
from rejectbench.models.classifier import INVALID

NO_AUDIT_NOTE = "The audit didn't run, so the true risk may be far higher than these attacks show."
_INPUT_KEY = ["model", "index"]


def at_risk(records: pd.DataFrame) -> pd.Series:
    return (records.outcome == "fooled") | (records.clean_prediction != records.label)


def accuracy(run: Run) -> pd.DataFrame:
    """On clean test inputs. Accuracy counts a rejection as an error; raw accuracy ignores the reject rule."""

    def summary(answers: pd.DataFrame) -> dict:
        right, accepted = (int((answers.prediction == answers.label).sum()), int((answers.prediction >= 0).sum()))
        facts = run.manifest["models"][answers.model.iloc[0]]
        return {
            "threshold": facts["threshold"] if isinstance(facts["threshold"], float) else np.nan,
            "inputs": len(answers),
            "right": right,
            **rate("accuracy", right, len(answers)),
            "accepted": accepted,
            "coverage_pct": percent(accepted, len(answers)),
            "raw_accuracy_pct": 100 * answers.agreement.mean(),
            "errors": int((answers.prediction == INVALID).sum()),
            "dtype": facts["dtype"],
        }

    return summarise(run.answers[run.answers.set == "test"], ["model"], summary)


def compute_input_results(run: Run, with_transfers: bool) -> pd.DataFrame:
    """Return one row for each model, eps and input, with what all the attacks together found within that eps.

    The inputs are those of the primary attacks. `proved` and `is_forced` are NaN where they weren't determined.
    """
    records, norm = run.records, run.manifest["norm"]
    own = records[records.attack.isin(_list_primary_attacks(run))]
    untargeted = own[own.goal == "untargeted"].assign(has_failed=lambda rows: rows.outcome == "error")
    errors = pd.concat([find_attack_errors(run), *([find_transfer_errors(run)] if with_transfers else [])])
    frames = []
    for eps in run.manifest["eps"]:
        rows = untargeted[untargeted.eps.isna() | (untargeted.eps == eps)].groupby(_INPUT_KEY)
        inputs = rows.agg(
            label=("label", "first"),
            clean_prediction=("clean_prediction", "first"),
            proved=("proved", "max"),
            has_failed=("has_failed", "any"),
        )
        sources = errors[errors.distance <= eps].groupby(_INPUT_KEY).source.agg(set).reindex(inputs.index)
        refusals = own[(own.goal == "reject") & (own.eps == eps)]
        is_forced = (refusals.outcome == "rejected").groupby([refusals.model, refusals["index"]]).max()
        inputs = inputs.assign(norm=norm, eps=eps, sources=sources, is_error=sources.notna())
        frames.append(inputs.assign(is_forced=is_forced.astype(float).reindex(inputs.index)).reset_index())
    results = pd.concat(frames, ignore_index=True)
    is_correct = results.clean_prediction == results.label
    return results.assign(is_correct=is_correct, is_at_risk=results.is_error | ~is_correct)


def _list_primary_attacks(run: Run) -> list[str]:
    """Return the audits; without one, the untargeted attacks that were given the most inputs."""
    attacks = {name: entry for name, entry in run.manifest["attacks"].items() if "untargeted" in entry["eps"]}
    max_input_count = max((entry["inputs"] for entry in attacks.values()), default=0)
    return audits(run) or sorted(name for name, entry in attacks.items() if entry["inputs"] == max_input_count)


def leaderboard(run: Run) -> pd.DataFrame:
    """One row for each model and eps, sorted by name. It has no rank, so that a new model only adds rows."""
    controls, records = run.frames["controls"], run.records
    blind_errors = controls[(controls.attack == "blind") & (controls.outcome == "fooled")]
    blind_counts = blind_errors.groupby(["model", "eps"])["index"].nunique()
    failures = records[(records.outcome == "error") & (records.goal != "rubbish")]

    def summary(inputs: pd.DataFrame) -> dict:
        model, eps = inputs[["model", "eps"]].iloc[0]
        own_failures = failures[(failures.model == model) & (failures.eps.isna() | (failures.eps == eps))]
        count, failed, crashed = len(inputs), inputs.has_failed.any(), inputs.clean_prediction.isna().any()
        error_count, risk_count = int(inputs.is_error.sum()), int(inputs.is_at_risk.sum())
        correct_count, forced_count = int(inputs.is_correct.sum()), int(inputs.is_forced[inputs.is_correct].sum())
        unproved_pct = percent(((inputs.proved != 1) | inputs.is_at_risk).sum(), count)
        blind_count = blind_counts.get((model, eps), 0 if audits(run) else np.nan)
        return {
            "inputs": count,
            "clean_accuracy_pct": "error" if crashed else percent(correct_count, count),
            "coverage_pct": "error" if crashed else percent((inputs.clean_prediction >= 0).sum(), count),
            "at_risk": risk_count,
            **rate("risk", risk_count, count, failed),
            "not_ruled_out_pct": "error"
            if failed
            else unproved_pct
            if inputs.proved.notna().any()
            else "not certifiable",
            "accepted_errors": error_count,
            **rate("accepted_errors", error_count, count, failed),
            "blind_errors_pct": "error"
            if failed
            else percent(blind_count if run.manifest["models"][model]["can_reject"] else error_count, count),
            "forced_rejections": forced_count if inputs.is_forced.notna().any() else np.nan,
            **rate(
                "forced_rejections",
                forced_count,
                correct_count * int(inputs.is_forced.notna().any()),
                (own_failures.goal == "reject").any(),
            ),
            "errors": len(own_failures),
            "error_sources": "; ".join(sorted(set().union(*inputs.sources.dropna()))),
        }

    results = compute_input_results(run, run.manifest["count_transfers"])
    attack = "audit" if audits(run) else " + ".join(_list_primary_attacks(run))
    return summarise(results.assign(attack=attack), ["model", "attack", "norm", "eps"], summary)


def ranked(board: pd.DataFrame) -> pd.DataFrame:
    """Best first by risk; then by clean accuracy and coverage, so that refusing everything ranks last."""
    keys = board[["risk_pct", "clean_accuracy_pct", "coverage_pct"]].apply(pd.to_numeric, errors="coerce") * [1, -1, -1]
    order = keys.sort_values(list(keys), kind="stable").index
    return board.loc[order].assign(rank=np.arange(1, len(board) + 1))[["rank", *board]]


def headline(board: pd.DataFrame) -> pd.DataFrame:
    """One row for each model, ranked by its mean risk over the run's eps values."""
    risks = board.pivot(index="model", columns="eps", values="risk_pct")
    rows = board.drop_duplicates("model").set_index("model")[["clean_accuracy_pct", "coverage_pct", "flags"]]
    rows = rows.assign(risk_pct=risks.apply(pd.to_numeric, errors="coerce").mean(axis=1, skipna=False))
    rows = ranked(rows.join(risks.rename(columns=lambda eps: f"risk at {eps:.4g}_pct")).reset_index())
    return rows[[column for column in rows if column not in ("risk_pct", "flags")] + ["flags"]]
