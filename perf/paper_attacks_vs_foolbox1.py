"""The first paper's four attacks beside Foolbox 1.1.0, on one model and the same (input, target) pairs.

Foolbox 1.1.0 is installed from PyPI into a folder of its own, and runs in a process of its own.
"""

import argparse
import collections
import collections.abc
import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import torch
from timing import add_machine_options, timed, use_machine
from torch import Tensor, nn

from rejectbench import load, load_data
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import Goal

THEIR_NAMES = {
    "fgsm": "GradientSignAttack",
    "igsa": "IterativeGradientSignAttack",
    "ga": "GradientAttack",
    "lbfgs": "LBFGSAttack",
}


def pairs(inputs: int, device: torch.device) -> tuple[Tensor, Goal]:
    x, labels = load_data("mnist").test.rows(slice(inputs))
    index, targets = (torch.arange(10) != labels[:, None]).nonzero().T
    return (x[index] / 255).to(device), Goal(labels[index].to(device), targets.to(device), index.to(device), "l2")


def by_foolbox(name: str, network: nn.Module, x: Tensor, goal: Goal) -> Tensor:
    collections.Iterable = collections.abc.Iterable  # type: ignore[attr-defined]
    import foolbox

    assert foolbox.__version__ == "1.1.0"
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].float())  # under NumPy 2 its steps are float64
    model, points = foolbox.models.PyTorchModel(network, (0, 1), 10, cuda=x.is_cuda), x.clone()
    for row, (label, target) in enumerate(zip(goal.labels.tolist(), goal.targets.tolist(), strict=True)):
        attack = getattr(foolbox.attacks, THEIR_NAMES[name])(model, foolbox.criteria.TargetClass(target))
        found = attack(x[row].cpu().numpy(), label)
        points[row] = x[row] if found is None else torch.from_numpy(found)
    network._forward_pre_hooks.clear()
    return points


def measure(side: str, inputs: int, device: torch.device) -> dict[str, tuple[float, int, float]]:
    """For each attack: seconds, pairs reached, and their median RMSD."""
    classifier, (x, goal), results = load("cnn").to(device).requires_grad_(False), pairs(inputs, device), {}

    def ours(name: str) -> Tensor:
        return ATTACKS[name](Executor(classifier, x), x, goal)

    for name in THEIR_NAMES:
        work = partial(ours, name) if side == "ours" else partial(by_foolbox, name, classifier.network, x, goal)
        points, seconds = timed(work)
        reached = goal.reached(classifier.predict(points))
        rmsd = (points - x)[reached].flatten(1).square().mean(dim=1).sqrt().median()
        results[name] = seconds, int(reached.sum()), float(rmsd)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--their-side", action="store_true", help=argparse.SUPPRESS)
    options = add_machine_options(parser).parse_args()
    device = use_machine(options)
    warnings.simplefilter("ignore")
    if options.their_side:
        print(json.dumps(measure("theirs", options.samples, device)))
        return
    with tempfile.TemporaryDirectory() as site:
        install = ["pip", "install", "--quiet", "--no-deps", "--target", site, "foolbox==1.1.0"]
        subprocess.run([sys.executable, "-m", *install], check=True)
        command, environment = [sys.executable, *sys.argv, "--their-side"], os.environ | {"PYTHONPATH": site}
        theirs = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    ours = measure("ours", options.samples, device)
    print(f"cnn, {9 * options.samples} pairs; seconds, pairs reached and median RMSD")
    for name in THEIR_NAMES:
        cells = ["{:7.2f} s {:4d} {:.4f}".format(*side[name]) for side in (theirs, ours)]
        print(f"{name:6} Foolbox {cells[0]}   ours {cells[1]}   {theirs[name][0] / ours[name][0]:.0f}x")
    totals = [sum(result[0] for result in side.values()) for side in (theirs, ours)]
    print(f"In all: {totals[0]:.1f} s against {totals[1]:.2f} s, {totals[0] / totals[1]:.0f}x")


if __name__ == "__main__":
    main()
