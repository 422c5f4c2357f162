"""The papers' tables, each published value beside ours."""

from pathlib import Path

import numpy as np
import pandas as pd

from rejectbench.bench.report.attack_tables import transfer_cell
from rejectbench.bench.report.statistics import rate
from rejectbench.bench.report.tables import Tables

TRANSFER_TABLES = {"fgsm": 5, "igsa": 6, "ga": 7, "lbfgs": 9}
_ACCURACY = ["inputs", "accuracy_pct", "accuracy_low_pct", "accuracy_high_pct"]
_SUCCESS = ["inputs", "success_pct", "success_low_pct", "success_high_pct"]


def published(name: str) -> pd.DataFrame:
    table = pd.read_csv(Path(__file__).with_name("published") / f"{name}.csv")
    return table.assign(paper_log10_roc=np.log10(table.paper_roc)) if "paper_roc" in table else table


def _paired(*measures: str) -> list[str]:
    return [column for measure in measures for column in (f"paper_{measure}", measure)]


def paper_tables(tables: Tables) -> Tables:
    """For a run of the whole benchmark. Rows are in the papers' order."""
    targeted = tables["targeted"]
    raw = tables["accuracy"].assign(model=tables["accuracy"].model.str.partition("@")[0]).drop_duplicates("model")
    raw_rates = [
        rate("accuracy", round(share * count / 100), count)
        for share, count in zip(raw.raw_accuracy_pct, raw.inputs, strict=True)
    ]
    table2 = pd.concat([raw[["model", "inputs"]].reset_index(drop=True), pd.DataFrame(raw_rates)], axis=1)
    lbfgs = pd.concat([targeted.assign(goal="targeted"), tables["rubbish"].assign(goal="rubbish")]).query(
        "attack == 'lbfgs'"
    )
    transfer = published("paper1_transfer").merge(tables["transfer"])
    screening = _paired("raw_accuracy_pct", "accuracy_after_rejection_pct", "rejected_pct")
    intervals = [rate("fooled", *counts) for counts in zip(transfer.fooled, transfer.examples, strict=True)]
    transfer = transfer.join(pd.DataFrame(intervals).drop(columns="fooled_pct"))
    crossed = [
        "source",
        "model",
        "examples",
        *_paired("fooled_pct"),
        "fooled_low_pct",
        "fooled_high_pct",
        *_paired("rejected_pct"),
    ]
    return {
        "paper1_table1": published("paper1_table1").merge(tables["variants"])[
            ["distance", "dimensions", "loss", "paper_pct", *_ACCURACY]
        ],
        "paper1_table2": published("paper1_table2").merge(table2)[["model", "paper_pct", *_ACCURACY]],
        "paper1_table3": published("paper1_table3").merge(targeted)[
            ["model", "attack", *_SUCCESS, *_paired("msps", "log10_roc", "rmsd")]
        ],
        "paper1_table4": published("paper1_table4").merge(targeted)[
            ["model", "attack", "paper_success_pct", *_SUCCESS, *_paired("msps", "log10_roc", "rmsd")]
        ],
        **{
            f"paper1_table{number}": transfer[transfer.attack == attack][crossed]
            for attack, number in TRANSFER_TABLES.items()
        },
        "paper1_table8": published("paper1_table8").merge(lbfgs)[
            ["model", "goal", *_paired("log10_roc", "rmsd", "mad", "linf")]
        ],
        "paper2_table1": published("paper2_table1").merge(tables["screening"])[
            ["data", "model", "inputs", *screening, "rejected_low_pct", "rejected_high_pct"]
        ],
    }


def six_by_six(cells: pd.DataFrame) -> pd.DataFrame:
    """A transfer table as the paper prints it: a row of its values above each row of ours."""
    rows = []
    for source, row in cells.groupby("source", sort=False):
        theirs = map(transfer_cell, row.paper_fooled_pct, row.paper_rejected_pct)
        ours = map(transfer_cell, row.fooled_pct, row.rejected_pct)
        ranges = (
            "" if pd.isna(low) else f"{low:.0f} to {high:.0f}"
            for low, high in zip(row.fooled_low_pct, row.fooled_high_pct, strict=True)
        )
        rows += [
            [source, "paper", *theirs],
            ["", f"ours, of {row.examples.iloc[0]}", *ours],
            ["", "95% interval", *ranges],
        ]
    return pd.DataFrame(rows, columns=["source", "", *(f"on {model}" for model in cells.model.unique())])
