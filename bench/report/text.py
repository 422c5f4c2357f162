"""Tables as CSV and markdown, with fixed decimals, and with users' text kept as text."""

import re
from collections.abc import Callable
from numbers import Integral, Real

import pandas as pd
from tabulate import tabulate

_FORMULA_START = re.compile(r"^(?=\s*[=+\-@']|[\t\r])")
_MARKUP = re.compile(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": " "})
_WOULD_LINK = re.compile(r"(?<!\w)@|:(?=//)|(?<=www)\.")


def csv_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return _FORMULA_START.sub("'", text)


def from_csv_text(text: str) -> str:
    return text.removeprefix("'")


def markdown_text(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], text).translate(_ENTITIES)
    return _WOULD_LINK.sub(lambda match: match[0] + "&#8203;", escaped)  # no mentions, no links


def number(column: str, value: object) -> str:
    """Percentages have two decimals, eps and thresholds six digits, other numbers four decimals."""
    if pd.isna(value):
        return ""
    if isinstance(value, Integral) or not isinstance(value, Real):
        return str(value)
    if column in ("eps", "threshold"):
        return f"{value:.6g}"
    decimals = 2 if column.endswith(("_pct", "msps", "log10_roc")) else 4
    return f"{round(float(value), decimals) + 0.0:.{decimals}f}"


def _cells(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    rows = [
        [
            escape(value) if isinstance(value, str) else number(column, value)
            for column, value in zip(table, row, strict=True)
        ]
        for row in table.itertuples(index=False)
    ]
    return pd.DataFrame(rows, columns=[escape(column) for column in table], dtype=object)


def to_csv(table: pd.DataFrame) -> str:
    return _cells(table, csv_text).to_csv(index=False, lineterminator="\n")


def to_markdown(table: pd.DataFrame) -> str:
    """Unpadded, so that one new row is a one-line diff."""
    cells = _cells(table, markdown_text)
    header = [markdown_text(_title(column)) for column in table]
    rule = ["---:" if pd.api.types.is_numeric_dtype(values) else "---" for _, values in table.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *cells.to_numpy()]) + "\n"


def to_terminal(table: pd.DataFrame) -> str:
    return tabulate(_cells(table, str).to_numpy(), [_title(column) for column in table], disable_numparse=True)


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n</details>\n"


def _title(column: str) -> str:
    return column if column.startswith("on ") else column.replace("_pct", " %").replace("_", " ")
