"""Reading results of format 1 as the current format."""

import ast
import hashlib
import math
import re
from typing import Any

import numpy as np
import pandas as pd

from rejectbench.bench.report.encoding import NORMS

# The defaults of the built-in attack classes in format 1, whose manifest has each attack's `repr`.
_DDN_DEFAULTS = {"short_steps": 30, "steps": 100, "finalists": 2, "escapes": 3, "queries": 320}
_DEFAULT_SETTINGS: dict[str, dict[str, Any]] = {
    "Audit": {"effort": 1.0, "examples": True},
    "PGD": {"steps": 100, "step_size": 0.1},
    "DDN": _DDN_DEFAULTS,
    "LinfDDN": _DDN_DEFAULTS,
    "SingleStep": {"epsilons": 1000},
    "IterativeSign": {"epsilons": 100, "steps": 10},
    "LBFGS": {"solves": 6, "iterations": 25, "memory": 8},
}
_DEFAULT_ROUNDS_SHA256 = "f23470b451fcb1b1fb8ee13a7616131e5739fb5e1c26621a120c2ffe69743f95"


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no file hashes, so `sha256` is empty."""
    return manifest | {
        "count_transfers": True,
        "sha256": {},
        "data": manifest["data"] | {"sampling": "first"},
        "attacks": {
            name: _migrate_attack(entry, manifest["attack_code"]) for name, entry in manifest["attacks"].items()
        },
        "models": {name: _migrate_model(entry) for name, entry in manifest["models"].items()},
    }


def migrate_records(records: pd.DataFrame, shape: list[int]) -> pd.DataFrame:
    """Format 1 has no L2 column, and rounds a distance to the nearest value, which can be above eps."""
    records = records.assign(l2=records.rmsd * math.prod(shape) ** 0.5)
    limits = {norm: records.eps.where(records.norm == norm).fillna(np.inf) for norm in NORMS}
    return records.assign(**{norm: np.minimum(records[norm], limits[norm]) for norm in NORMS})


def _migrate_model(entry: dict[str, Any]) -> dict[str, Any]:
    """An operating point set the first condition's threshold, and no other."""
    has_operating_point = re.search(r"@(cov)?[\d.]+$", entry["source"] or "")
    calibration = has_operating_point and {"thresholds": [entry["threshold"]], "log_odds": False, "ties": None}
    return entry | {"operations": None, "calibration": calibration}


def _migrate_attack(entry: dict[str, Any], code_hash: str) -> dict[str, Any]:
    settings = _parse_settings(entry["settings"])
    if settings is None:  # a plug-in, whose text ends in a hash of its own source
        return entry | {"version": None, "settings": {}, "source_hash": entry["settings"]}
    return entry | {"version": code_hash, "settings": settings, "source_hash": None}


def _parse_settings(text: str) -> dict[str, Any] | None:
    """Return the settings that aren't the defaults, or None if `text` isn't the `repr` of a built-in attack."""
    class_name = text.partition("(")[0]
    if class_name not in (*_DEFAULT_SETTINGS, "FoolboxAttack", "ArtAttack") or not text.endswith(")"):
        return None
    call: Any = ast.parse(text, mode="eval").body
    values = {keyword.arg: _evaluate_literal(keyword.value) for keyword in call.keywords}
    if class_name not in _DEFAULT_SETTINGS:
        return {"class": values["name"], **dict(values["settings"])}
    if hashlib.sha256(values.get("rounds", "").encode()).hexdigest() == _DEFAULT_ROUNDS_SHA256:
        del values["rounds"]
    return {key: value for key, value in values.items() if repr(value) != repr(_DEFAULT_SETTINGS[class_name].get(key))}


def _evaluate_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
