"""The report's README: the audit first, then every other table."""

import re

import pandas as pd

from rejectbench.bench.report import figures, leaderboard
from rejectbench.bench.report.claims import against_baseline, find_softmax_baseline
from rejectbench.bench.report.flags import audits
from rejectbench.bench.report.page import Page
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.tables import Tables
from rejectbench.bench.report.text import markdown_text
from rejectbench.hashing import compute_hash

_BOARD_COLUMNS = (
    "rank",
    "model",
    "risk",
    "not_ruled_out",
    "clean_accuracy",
    "coverage",
    "accepted_errors_",
    "blind",
    "forced_rejections_",
    "error_sources",
    "flags",
)
_ABOUT = {
    "accuracy": ("Clean accuracy", "Accuracy counts a rejection as an error; raw accuracy ignores the reject rule."),
    "untargeted": (
        "Untargeted attacks",
        "Success is an accepted wrong answer. Inputs that are accepted and wrong to begin with are left out.",
    ),
    "targeted": (
        "Targeted attacks",
        "Success is at least one target accepted; MSpS is the mean number of them. FGSM, IGSA and GA never aim at "
        "their target. RoC reflects the output layer more than robustness.",
    ),
    "distances": (
        "The nearest accepted error",
        "The median over all inputs, of the nearest that any attack of the run found. A failure counts as infinite.",
    ),
    "forced_rejection": (
        "Forced rejection",
        "How many inputs that are accepted and right an attacker can have refused.",
    ),
    "rubbish": (
        "Rubbish",
        "Images of N(0.5, 0.1^2): accepted as they are, and after an attack (L-BFGS aims at each class).",
    ),
    "detection": (
        "Detecting foreign inputs",
        "By the acceptance score. FPR95 is the share of foreign inputs accepted where 95% of test inputs are.",
    ),
    "equal_coverage": (
        "Rejection at equal coverage",
        "Each threshold accepts the same share of test inputs, so the rows can be ranked.",
    ),
    "screening": ("Each model's own rule", "On test, ambiguous and foreign inputs."),
    "separation": ("Ambiguous or foreign?", "AUROCs, the first-named set being the positive class."),
}


def transfer_name(attack: str, eps: float) -> str:
    """A file name: an attack's name is user's text."""
    safe = (
        attack
        if re.fullmatch(r"[a-z0-9-]{1,40}", attack)
        else f"{re.sub('[^a-z0-9]+', '-', attack.lower())[:40]}-{compute_hash(attack)[:6]}"
    )
    return safe if pd.isna(eps) else f"{safe}_{eps:.6g}"


def front_page(run: Run, tables: Tables) -> Page:
    manifest, page = run.manifest, Page("rejectbench results")
    page.text(
        f"Data: {markdown_text(manifest['data']['name'])}. Size: {manifest['size']}. Seed: {manifest['seed']}. "
        "Ranges in parentheses are exact 95% intervals. Each table is also a CSV file in this folder."
    )
    if manifest["data"]["sampling"] == "random":
        page.text("The test inputs are ordered by class, so they were sampled at random, with a fixed seed.")
    if run.has_studies:
        page.text("[reproduction.md](reproduction.md) sets the two papers' tables, figures and claims beside ours.")
    if manifest["failed_jobs"]:
        page.text("## Failed jobs", "\n".join(f"- {markdown_text(job)}" for job in manifest["failed_jobs"]))
    if "leaderboard" in tables:
        _audit(page, run, tables)
    warnings = [
        f"- {markdown_text(f'{name}: {advice}')}"
        for name, model in sorted(manifest["models"].items())
        for advice in [*model["wiring"]["problems"].values(), (model["calibration"] or {}).get("ties")]
        if advice
    ]
    if len(tables["flags"]) or warnings:
        page.text("## Reliability", "A flagged model may be less robust than its numbers say.")
        page.table(tables["flags"]) if len(tables["flags"]) else None
        page.text("\n".join(warnings))
    for name, (title, about) in _ABOUT.items():
        if name in tables:
            page.text(f"## {title}", about)
            page.table(tables[name], fold=f"{name}.csv" if len(tables[name]) > 30 else None)
            _figures_after(page, name, run, tables)
    if "transfer" in tables:
        _transfer(page, tables["transfer"])
    return page


def _audit(page: Page, run: Run, tables: Tables) -> None:
    board = tables["leaderboard"]
    page.text(
        "## Leaderboard",
        f"**Robust risk** is the share of inputs that are rejected or wrong when clean, or that have an accepted wrong "
        "point within eps. Lower is better. "
        f"It is measured on {board.inputs.iloc[0]} inputs in {board.norm.iloc[0]}, and counts the errors of "
        f"every attack{' and of transfer between the models' * run.manifest['count_transfers']}.",
    )
    if not audits(run):
        page.text(f"**{leaderboard.NO_AUDIT_NOTE}**")
    page.table(leaderboard.headline(board))
    page.text(
        "The true risk lies between *risk*, which attacks found, and *not ruled out*, which interval bounds leave. "
        "*Blind errors* are the accepted errors that the same attack finds when it can't see the reject rule."
    )
    for (attack, eps), rows in board.groupby(["attack", "eps"]):
        ranked = leaderboard.ranked(rows)
        page.text(f"### {markdown_text(attack)} at {eps:.6g}")
        page.table(ranked[[column for start in _BOARD_COLUMNS for column in ranked if column.startswith(start)]])
    if "rbf-robust" in set(board.model) and find_softmax_baseline(run) and "audit" in run.manifest["attacks"]:
        page.text(
            "### Does the RBF head beat a thresholded softmax?",
            "Both have one network and one adversarial training budget, and accept the same share of held-out images. "
            "They differ in the head and in the loss: only the RBF's lets an attacked input be rejected.",
        )
        page.table(against_baseline(run))
    page.figure("risk_against_eps", "Robust risk against eps.", figures.risk_against_eps, board)
    swept = tables.get("thresholds", board[board.eps == board.eps.min()])
    if swept.model.str.replace(r"@[^@]*$", "", regex=True).duplicated().any():
        page.figure(
            "risk_against_threshold",
            "Robust risk against the threshold. Each point is an audit of its own.",
            figures.risk_against_threshold,
            swept,
        )


def _figures_after(page: Page, name: str, run: Run, tables: Tables) -> None:
    papers = [attack for attack, facts in run.manifest["attacks"].items() if facts["kind"] == "paper"]
    if name in ("targeted", "untargeted") and len(rows := tables[name][tables[name].attack.isin(papers)]):
        page.figure(f"{name}_success", f"The first paper's attacks, {name}.", figures.success_bars, rows)
    if name == "distances" and "error_curves" in tables:
        for attack, curves in tables["error_curves"].groupby("attack"):
            caption = f"Accepted errors against eps, by {markdown_text(attack)}."
            page.figure(f"errors_{transfer_name(attack, float('nan'))}", caption, figures.error_curves, curves)
    if name == "detection":
        page.figure(
            "risk_coverage",
            "Risk against coverage on clean test inputs.",
            figures.risk_coverage,
            tables["risk_coverage"],
        )


def _transfer(page: Page, transfer: pd.DataFrame) -> None:
    page.text(
        "## Transfer",
        "Each row's adversarial examples, judged by each column's model: the share accepted and wrong, and in "
        "parentheses the share rejected. `examples` is the row's denominator.",
    )
    matrices = {
        transfer_name(attack, eps): (attack, eps, cells)
        for (attack, eps), cells in transfer.groupby(["attack", "eps"], dropna=False)
    }
    page.text(", ".join(f"[{markdown_text(name)}](transfer/{name}.md)" for name in matrices))
    for name, (attack, _, cells) in matrices.items() if transfer.model.nunique() > 1 else ():
        if attack not in ("pgd", "ddn", "ddn-linf") or transfer.attack.nunique() == 1:
            page.figure(f"transfer_{name}", f"Transfer: {markdown_text(name)}.", figures.transfer_heat_map, cells)
