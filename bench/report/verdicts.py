"""Deciding a claim from records, at the 5% level."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rejectbench.bench.report.statistics import interval, sign_test

HOLDS, FAILS, UNKNOWN = "holds", "doesn't hold", "can't tell at this sample size"


class Finding(NamedTuple):
    verdict: str
    evidence: str


def _decide(for_it: bool, against_it: bool) -> str:
    return HOLDS if for_it else FAILS if against_it else UNKNOWN


def lower(first: pd.Series, second: pd.Series, what: str, scale: float = 1) -> Finding:
    """Is `first` lower than `second`, input by input? A two-sided exact sign test."""
    pairs = pd.concat([first, second], axis=1, join="inner").dropna().to_numpy(float)
    wins, losses = int((pairs[:, 0] < pairs[:, 1]).sum()), int((pairs[:, 0] > pairs[:, 1]).sum())
    means = scale * pairs.mean(axis=0) if len(pairs) else [np.nan] * 2
    evidence = (
        f"{what}: {means[0]:.3g} against {means[1]:.3g}; lower on {wins} and higher on {losses} of {len(pairs)} inputs"
    )
    return Finding(_decide(sign_test(wins, losses) < 0.025, sign_test(losses, wins) < 0.025), evidence)


def opposite(finding: Finding) -> Finding:
    return finding._replace(verdict={HOLDS: FAILS, FAILS: HOLDS}.get(finding.verdict, UNKNOWN))


def share_between(count: float, total: float, least: float, most: float, what: str) -> Finding:
    """Is the share, with all of its 95% interval, between `least` and `most` percent?"""
    low, high = interval(count, total)
    evidence = f"{what}: {count:.0f} of {total:.0f} ({low:.1f}% to {high:.1f}%), taken to need {least:g}% to {most:g}%"
    return Finding(_decide(least <= low and high <= most, high < least or low > most), evidence)


def auroc_above(positives: np.ndarray, negatives: np.ndarray, least: float) -> Finding:
    """With DeLong's standard error."""
    placements = [
        (np.searchsorted(np.sort(other), own, "left") + np.searchsorted(np.sort(other), own, "right")) / 2 / len(other)
        for own, other in ((positives, negatives), (negatives, positives))
    ]
    area, reach = placements[0].mean(), 1.96 * np.sqrt(sum(part.var() / len(part) for part in placements))
    enough = min(len(positives), len(negatives)) >= 30  # the normal approximation needs them
    evidence = f"AUROC {area:.3f} ({area - reach:.3f} to {min(1, area + reach):.3f}), taken to need {least:g}"
    return Finding(_decide(enough and bool(area - reach > least), enough and bool(area + reach < least)), evidence)
