"""The audit beside standard AutoAttack (`pip install pyautoattack`), on the same inputs in one process.

    python perf/audit_vs_autoattack.py trades --published FOLDER

FOLDER holds the published weights named in hard_models.py.
"""

import argparse
from functools import partial
from pathlib import Path

import hard_models
import torch
from pyautoattack import AutoAttack
from timing import add_machine_options, fastest_batch, timed, use_machine
from torch import Tensor, nn

from rejectbench import evaluate
from rejectbench.bench.data.named import named_dataset

CASES = {"wong_kolter": (0.1, 500), "trades": (0.3, 1000), "single_step": (0.3, 1000), "saturated": (0.3, 200)}


def gradient(network: nn.Module, x: Tensor) -> None:
    x = x.clone().requires_grad_()
    network(x).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--published", type=Path)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--attacks", nargs="+", default=["audit"], help="such as audit:effort=0.3")
    options = add_machine_options(parser).parse_args()
    device = use_machine(options)
    eps, samples = CASES[options.model]
    samples = options.samples or samples
    build = getattr(hard_models, options.model)
    network = (build(options.published) if options.model in ("wong_kolter", "trades") else build()).to(device)
    images, labels = named_dataset("mnist").test.rows(slice(samples))
    x, labels = (images / 255).to(device), labels.to(device)

    peer = AutoAttack(network, norm="Linf", eps=eps, version="standard", device=device, seed=0)
    batch_size = fastest_batch(partial(gradient, network.requires_grad_(False)), x)
    (points, _), peer_seconds = timed(lambda: peer.run_standard_evaluation(x, labels, batch_size=batch_size))
    with torch.no_grad():
        theirs = (network(points).argmax(dim=1) != labels).cpu().numpy()
    print(f"{options.model}, {samples} inputs, eps {eps}")
    print(f"AutoAttack: {theirs.sum()} errors in {peer_seconds:.0f} s, at batch {batch_size}", flush=True)

    run = {"eps": eps, "samples": samples, "device": str(device), "workers": 1, "cache": False}
    for attack in options.attacks:
        tables, seconds = timed(partial(evaluate, network, attacks=attack, **run))
        ours = (tables["records"].query("goal == 'untargeted'").sort_values("index").outcome == "fooled").to_numpy()
        print(f"{attack}: {ours.sum()} errors in {seconds:.1f} s, {peer_seconds / seconds:.1f}x faster")
        print(f"only AutoAttack: {(theirs & ~ours).nonzero()[0].tolist()}; only ours: {(ours & ~theirs).sum()}")


if __name__ == "__main__":
    main()
