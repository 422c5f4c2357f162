"""All the derived files of a run."""

from pathlib import Path
from typing import NamedTuple

from rejectbench.bench.report import attack_tables, leaderboard
from rejectbench.bench.report.beside_papers import paper_tables
from rejectbench.bench.report.claims import claims_table
from rejectbench.bench.report.flags import audits
from rejectbench.bench.report.front_page import front_page, transfer_name
from rejectbench.bench.report.page import readable
from rejectbench.bench.report.reproduction_page import reproduction_page
from rejectbench.bench.report.stored import Run, read_run, replace_derived_files
from rejectbench.bench.report.tables import Tables, build_tables
from rejectbench.bench.report.text import to_csv, to_markdown, to_terminal


class Report(NamedTuple):
    files: dict[str, bytes]
    summary: str  # the headline table, for a terminal
    errors: list[str]  # a line for each model and attack with `error` records


def render(run: Run) -> Report:
    tables = build_tables(run)
    pages = {"README.md": front_page(run, tables)}
    exported = dict(tables)
    if run.has_studies:
        beside = paper_tables(tables) | {"claims": claims_table(run)}
        pages["reproduction.md"] = reproduction_page(run, tables | beside)
        exported |= {f"papers/{name}": table for name, table in beside.items()}
    files = {f"{name}.csv": to_csv(table).encode() for name, table in exported.items()}
    for (attack, eps), cells in (
        tables["transfer"].groupby(["attack", "eps"], dropna=False) if "transfer" in tables else ()
    ):
        matrix, name = attack_tables.transfer_matrix(cells), f"transfer/{transfer_name(attack, eps)}"
        files |= {f"{name}.csv": to_csv(matrix).encode(), f"{name}.md": to_markdown(matrix).encode()}
    for name, page in pages.items():
        files |= {name: page.markdown()} | {figure: draw() for figure, draw in page.figures.items()}
    faults = run.records[run.records.outcome == "error"].groupby(["attack", "model", "note"]).size()
    errors = [f"{attack} on {model}: {note} ({count} records)" for (attack, model, note), count in faults.items()]
    return Report(files, _summary(run, tables), errors)


def rebuild(directory: Path) -> Report:
    report = render(read_run(directory))
    replace_derived_files(directory, report.files)
    return report


def _summary(run: Run, tables: Tables) -> str:
    sections = []
    if (board := tables.get("leaderboard")) is not None:
        title = f"Robust risk in {board.norm.iloc[0]} on {board.inputs.iloc[0]} inputs; lower is better"
        sections.append(f"{title}\n\n{to_terminal(readable(leaderboard.headline(board)))}")
    if audits(run):
        return "\n\n".join(sections)
    wanted = (
        "model",
        "attack",
        "eps",
        "inputs",
        "success_pct",
        "rejected_pct",
        "msps",
        "median_distance",
        "forced_pct",
        "accepted_pct",
        "flags",
    )
    main: list[str] = [name for name in ("targeted", "untargeted", "distances") if name in tables]
    shown = main or [name for name in ("forced_rejection", "rubbish") if name in tables]
    details = [f"{name.capitalize()}\n\n{to_terminal(readable(tables[name].filter(wanted)))}" for name in shown]
    return "\n\n".join([*details, *sections, *[leaderboard.NO_AUDIT_NOTE] * len(sections)])
