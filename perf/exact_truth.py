"""The audit, the proofs and the minimum distances against the MILP truth for Wong and Kolter's network at 0.1.

FOLDER holds its weights (see hard_models.py) and wk17a_milp_first500.csv, merged from the runs published in
vtjeng/MIPVerify.jl. Exits with 1 if a result contradicts the truth.
"""

import argparse
import sys
from pathlib import Path

import hard_models
import pandas as pd
import torch
from timing import add_machine_options, timed, use_machine

from rejectbench import Classifier, evaluate, load_data
from rejectbench.models.certificates import Prover


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, required=True, metavar="FOLDER")
    options = add_machine_options(parser).parse_args()
    run = {"device": str(use_machine(options)), "eps": 0.1, "cache": False}
    network, test = hard_models.wong_kolter(options.published), load_data("mnist").test
    truth = pd.read_csv(options.published / "wk17a_milp_first500.csv", index_col=0)
    robust = truth["verdict_linf_0.1"] == "robust"

    records, seconds = timed(lambda: evaluate(network, samples=10_000, **run)["records"])
    audit = records[records.goal == "untargeted"].set_index("index")
    fooled, proved = audit.outcome == "fooled", audit.proved == 1
    impossible, unsound = (fooled[:500] & robust).sum(), (proved[:500] & ~robust).sum()
    print(f"All 10,000: {fooled.sum()} errors (exactly 438 exist) and {proved.sum()} proofs, in {seconds:.0f} s")
    print(f"First 500: {fooled[:500].sum()} errors of {(~robust).sum()}, {impossible} of them on robust images")
    print(f"First 500: {proved[:500].sum()} proofs, {unsound} of them for attackable images")

    exact = truth.dist_upper[(truth.solved_optimal == 1) & (truth.dist_upper > 0)]
    found = evaluate(network, *test.rows(exact.index.tolist()), attacks="ddn-linf", **run)["records"]
    ratios = found.linf / exact.to_numpy()
    print(f"{len(exact)} minimum distances over the exact ones: median {ratios.median():.4f}, most {ratios.max():.4f}")

    # Interval bounds prove little at 0.1 for this network, so each image's largest proved eps is checked too.
    x, labels = test.rows(exact.index.tolist())
    prove, grid = Prover(Classifier(network), x[:2] / 255), torch.arange(1, 501) / 5000
    radii = torch.stack([eps * prove(x / 255, labels, float(eps)) for eps in grid]).amax(dim=0).numpy()
    shares = radii / exact
    print(f"Largest proved eps over the exact distance: median {shares.median():.2f}, most {shares.max():.2f}")
    sys.exit(int(impossible + unsound + (ratios < 0.999).sum() + (shares >= 1).sum() > 0))


if __name__ == "__main__":
    main()
