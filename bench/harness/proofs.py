"""Holding every attack of a run against its proofs."""

import pandas as pd

from rejectbench.bench.harness.judge import FOOLED


class BrokenProof(RuntimeError):
    """An attack fooled a model where the bounds said that none can. One of the two has a bug."""


def check_proofs(records: pd.DataFrame, transfers: pd.DataFrame) -> None:
    """The proofs are in L-inf. An L2 budget bounds the L-inf distance too, so transfers in either norm count."""
    safe_within = records[records.proved.fillna(0) == 1].groupby(["model", "index"]).eps.max().rename("safe")
    fooled = records[(records.outcome == FOOLED) & (records.goal != "rubbish")]
    found = [fooled[["model", "attack", "index"]].assign(distance=fooled.eps.fillna(fooled.linf))]
    for model in safe_within.index.unique("model"):
        answers = transfers.get(f"on {model}", transfers.label)
        crossing = transfers[(answers >= 0) & (answers != transfers.label)]
        found.append(crossing[["attack", "index"]].assign(model=model, distance=crossing.eps))
    for successes in found:
        both = successes.join(safe_within, on=["model", "index"])
        for row in both[both.distance <= both.safe].to_dict("records"):
            raise BrokenProof(
                f"{row['attack']} fooled {row['model']} on input {row['index']}, which was proved safe within "
                f"{row['safe']:g}. This is a bug in rejectbench: please report it."
            )
