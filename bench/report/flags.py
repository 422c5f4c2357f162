"""Signs that a row's numbers may be too good, each with what to do next."""

from collections.abc import Iterator

import pandas as pd

from rejectbench.attacks.board import BY_GRADIENT, BY_SEARCH, STILL_IMPROVING
from rejectbench.bench.harness.attacking import NAN_GRADIENT, ZERO_GRADIENT
from rejectbench.bench.report.attack_tables import nearest_errors
from rejectbench.bench.report.found_errors import TRANSFER, find_attack_errors, find_transfer_errors
from rejectbench.bench.report.stored import Run

TRANSFER_FLAG = "transfer wins"
ADVICE = {
    "errors": "A job failed, a candidate was illegal or the scores were NaN. The records' note column says which.",
    "zero gradients": "Gradient attacks see nothing. Give Classifier(..., substitute=...) a differentiable stand-in.",
    "NaN gradients": "Look for a sqrt, log or division at 0, and add a small constant or give a substitute.",
    "random": "Gradients were averaged over draws and each verdict is a vote of fresh draws. "
    "An attacker who may retry needs only one bad draw.",
    "batch dependent": "Scores depend on the rest of the batch, so no number is well defined. Use running statistics.",
    "gradient-free wins": "Square broke many inputs that gradients didn't, so they mislead. "
    "Give a substitute, or run --attacks audit:effort=10.",
    TRANSFER_FLAG: "Another model's examples fool inputs that the audit didn't. Run --attacks audit:effort=10.",
    "other attack wins": "Another attack fools inputs that the audit didn't. Run --attacks audit:effort=10.",
    "unbounded attack fails": "Even with no budget the search finds no error. Unless the model rejects everything or "
    "knows one class, its scores give no guidance: return raw scores, or give a substitute.",
    "nearer attack wins": "Other attacks found far nearer errors than a minimum-distance attack did, so the distances "
    "are loose upper bounds. Run the audit at several eps in that norm.",
    "still improving": "The last round was still gaining on some inputs. Run --attacks audit:effort=10.",
}
_COLUMNS = ["model", "flag", "count", "out_of", "needed"]


def flag_evidence(run: Run) -> pd.DataFrame:
    """Every sign that was seen at all. A flag is raised where `count` reaches `needed`."""
    errors, groups = pd.concat([find_attack_errors(run), find_transfer_errors(run)]), run.records.groupby("model")
    rows = [(name, *sign) for name, records in groups for sign in _signs(run, name, records, errors)]
    for name, records in nearest_errors(run).groupby("model"):
        beaten, inputs = records[records.distance < 0.8 * records.own_distance], records["index"].nunique()
        rows.append((name, "nearer attack wins", beaten["index"].nunique(), inputs, max(3, inputs // 5)))
    return pd.DataFrame([row for row in rows if row[2]], columns=_COLUMNS)


def flags_table(run: Run) -> pd.DataFrame:
    evidence = flag_evidence(run)
    is_counted = (evidence.flag != TRANSFER_FLAG) | run.manifest["count_transfers"]
    raised = evidence[(evidence["count"] >= evidence.needed) & is_counted].drop(columns="needed")
    return raised.assign(what_to_do=raised.flag.map(ADVICE)).sort_values(["model", "flag"], ignore_index=True)


def flags_by_model(flags: pd.DataFrame) -> dict[str, str]:
    return {model: "; ".join(group.flag) for model, group in flags.groupby("model")}


def _signs(run: Run, model: str, records: pd.DataFrame, errors: pd.DataFrame) -> Iterator[tuple[str, int, int, int]]:
    """(flag, count, out of, count needed)"""
    wiring = run.manifest["models"][model]["wiring"]
    real = records[records.goal != "rubbish"]
    inputs = real["index"].nunique()
    yield "errors", int((records.outcome == "error").sum()), len(records), 1
    yield "random", int(wiring["random"]), 1, 1
    yield "batch dependent", int(wiring["batch_dependent"]), 1, 1
    yield ("zero gradients", real["index"][real.gradient == ZERO_GRADIENT].nunique(), inputs, max(1, inputs // 20))
    yield "NaN gradients", real["index"][real.gradient == NAN_GRADIENT].nunique(), inputs, 1
    for audit in audits(run)[:1]:
        yield from _audit_signs(run, model, audit, records[records.goal == "untargeted"], errors)


def audits(run: Run) -> list[str]:
    """The audits in the run, by name; there are several if it was given with different settings."""
    return sorted(name for name, attack in run.manifest["attacks"].items() if attack["is_audit"])


def _audit_signs(
    run: Run, model: str, name: str, untargeted: pd.DataFrame, errors: pd.DataFrame
) -> Iterator[tuple[str, int, int, int]]:
    audit = untargeted[untargeted.attack == name]
    inputs, unbroken = audit["index"].nunique(), audit[audit.outcome.isin(["resisted", "rejected"])]
    searched = audit[audit.note.isin([BY_SEARCH, BY_GRADIENT])]
    if len(searched):  # at the eps where Square's share is largest
        shares = searched.assign(by_search=searched.note == BY_SEARCH).groupby("eps").by_search.agg(["sum", "size"])
        needed = (shares["size"] // 4).clip(lower=max(3, inputs // 25))
        worst = (shares["sum"] / needed).idxmax()
        yield "gradient-free wins", int(shares["sum"][worst]), int(shares["size"][worst]), int(needed[worst])
    yield (
        "still improving",
        unbroken["index"][unbroken.note == STILL_IMPROVING].nunique(),
        inputs,
        max(2, inputs // 50),
    )

    def count_missed(errors: pd.DataFrame) -> int:
        nearest = unbroken["index"].map(errors[errors.model == model].groupby("index").distance.min())
        return unbroken["index"][nearest <= unbroken.eps].nunique()

    few = inputs // 200 + 1
    is_transfer = errors.source == TRANSFER
    yield "other attack wins", count_missed(errors[~is_transfer & (errors.source != name)]), inputs, few
    yield TRANSFER_FLAG, count_missed(errors[is_transfer]), inputs, few
    controls = run.frames["controls"]
    unbounded = controls[(controls.model == model) & (controls.audit == name) & (controls.attack == "unbounded")]
    yield (
        "unbounded attack fails",
        int((unbounded.outcome != "fooled").sum()),
        len(unbounded),
        max(min(2, inputs), len(unbounded) // 2),
    )
