"""Exact intervals and tests."""

import numpy as np
import pandas as pd
from scipy import special


def percent(count: float, total: float) -> float:
    return 100 * count / total if total else np.nan


def interval(count: float, total: float) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, in percent."""
    if not total:
        return np.nan, np.nan
    low = special.betaincinv(count, total - count + 1, 0.025) if count > 0 else 0.0
    high = special.betaincinv(count + 1, total - count, 0.975) if count < total else 1.0
    return 100 * low, 100 * high


def rate(name: str, count: float, total: float, failed: bool = False) -> dict[str, float | str]:
    """A percentage with its interval, as table columns. With errors among its inputs there is no honest rate."""
    low, high = (np.nan, np.nan) if failed else interval(count, total)
    return {
        f"{name}_pct": "error" if failed else percent(count, total),
        f"{name}_low_pct": low,
        f"{name}_high_pct": high,
    }


def sign_test(wins: int, losses: int) -> float:
    """McNemar's exact test: the chance of at least `wins` among the pairs that differ, were each a coin flip."""
    return float(special.betainc(wins, losses + 1, 0.5)) if wins else 1.0


def log10_mean(log10_values: pd.Series) -> float:
    """log10 of the mean of numbers that may be far below what a float holds."""
    values = log10_values.dropna().to_numpy() * np.log(10)
    return float((special.logsumexp(values) - np.log(len(values))) / np.log(10)) if len(values) else np.nan
