"""Do Foolbox's or ART's attacks, transfer, or a tenfold audit fool an input that the audit missed?

    python perf/others_vs_audit.py                   # every model of the default run
    python perf/others_vs_audit.py --models rbf-robust rbf-certified --eps 0.3 --samples 2000 --also audit:effort=10

Inputs that the audit broke or the bounds proved need no second opinion, so only the others are attacked.
"""

import argparse
from collections import Counter

import torch
from timing import add_machine_options, use_machine

from rejectbench import evaluate, load_data
from rejectbench.bench.harness.choices import choose_models

OTHERS = (
    "foolbox:PGD",
    "foolbox:LinfDeepFool:steps=20,candidates=3",
    "foolbox:LInfFMN",
    "art:APGD:max_iter=50,nb_random_init=1",
    "art:Square:max_iter=200",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=[])
    parser.add_argument("--eps", type=float, nargs="+", default=[0.1, 0.2, 0.3])
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--also", nargs="+", default=[], help="further attacks")
    options = add_machine_options(parser).parse_args()
    device, data, total = str(use_machine(options)), load_data("mnist"), Counter()
    names = [choice.name for choice in choose_models(options.models, data)]
    audited = evaluate(names, eps=options.eps, samples=options.samples, device=device)
    records = audited["records"].query("goal == 'untargeted'")
    for (model, eps), rows in records.groupby(["model", "eps"]):
        unsettled = torch.tensor(rows["index"][(rows.outcome != "fooled") & (rows.proved.fillna(0) != 1)].tolist())
        if len(unsettled):
            attacks = [*OTHERS, *options.also]
            found = evaluate(model, *data.test.rows(unsettled), attacks=attacks, eps=eps, device=device)["records"]
            assert not (found.outcome == "error").any(), found.note[found.outcome == "error"].iloc[0]
            wins = found[(found.goal == "untargeted") & (found.outcome == "fooled") & (found.linf <= eps + 2e-6)]
            missed = sorted(set(unsettled[wins["index"].tolist()].tolist()))
            total[model] += len(missed)
            print(
                f"{model} at {eps}: {len(unsettled)} unsettled, missed {missed}", dict(Counter(wins.attack)), flush=True
            )
    print(f"Missed in all: {sum(total.values())}; most on one model: {max(total.values())} of {options.samples} inputs")
    print(
        "Flags, which include transfer between these models:", audited["flags"][["model", "flag", "count"]].to_numpy()
    )


if __name__ == "__main__":
    main()
