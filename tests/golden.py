"""The recorded behavior of the built-in attacks and recipes. `python tests/golden.py` records it after a change.

It refuses to replace a result whose version is unchanged.
"""

import dataclasses
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from helpers import untargeted
from torch import nn

from rejectbench import Classifier, softmax_confidence
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.engine.executor import Executor
from rejectbench.models.precision import use_default_dtype
from rejectbench.models.pretrained import LOCK_FILE, PRETRAINED_DIRECTORY
from rejectbench.models.spec import MODELS
from rejectbench.models.trained_weights import create_probe_inputs
from rejectbench.models.training import TRAINING_VERSION, train
from rejectbench.models.variants import study_specs

GOLDEN_PATH = Path(__file__).with_name("fixtures") / "golden.json"


def has_same_values(name, actual, expected):
    """The tolerance covers other machines' rounding, which L-BFGS amplifies."""
    return np.allclose(actual["values"], expected["values"], rtol=0.05 if name == "lbfgs" else 0.002)


def create_pattern(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float64).square().sin().view(shape)


def compute_attack_result(name):
    """The network is smooth and in float64, so that the machine's rounding doesn't steer the search."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4)).double()
    network.load_state_dict({key: create_pattern(*value.shape) for key, value in network.state_dict().items()})
    classifier, x = (
        Classifier(network, 0.6, softmax_confidence, mean=0.5),
        0.5 + 0.4 * create_pattern(12, 1, 4, 4).float(),
    )
    attack, model, values = ATTACKS[name], Executor(classifier, x), []
    for norm in attack.norms:
        eps = {"linf": 0.1, "l2": 0.3}[norm] if attack.bounded else torch.inf
        found = attack(model, x, untargeted(classifier.scores(x).argmax(dim=1), norm, eps))
        perturbations = getattr(found, "points", found) - x
        values += [perturbations.abs().sum().item(), perturbations.square().sum().item()]
    # A changed default may leave this small problem's result as it is.
    settings_checksum = zlib.crc32(repr(dataclasses.astuple(attack)).encode())
    return {"version": attack.version, "values": [*values, *settings_checksum.to_bytes(4)]}


def list_pretrained_specs():
    names = json.loads((PRETRAINED_DIRECTORY / LOCK_FILE).read_text())["weights"]
    return [spec for spec in (*(MODELS[name] for name in MODELS.names()), *study_specs()) if spec.name in names]


def compute_training_result(spec):
    """Return the losses of the first steps, in float64 for the same reason."""
    losses = []

    def record_loss(network, x, labels, progress):
        with use_default_dtype(torch.float64):
            losses.append(spec.loss(network, x.double(), labels, progress))
        return losses[-1]

    def create_network(shape, class_count):
        network = spec.network(shape, class_count).double()
        network.register_forward_pre_hook(lambda module, inputs: inputs[0].double())
        return network

    recipe = dataclasses.replace(spec.recipe, epochs=1, batch_size=8, bfloat16=False)
    shortened = dataclasses.replace(spec, network=create_network, loss=record_loss, recipe=recipe)
    train(shortened, create_probe_inputs(48, (1, 8, 8)), torch.arange(48) % 10, 10)
    return {
        "version": [spec.version, TRAINING_VERSION, *dataclasses.astuple(spec.recipe)],
        "values": [loss.item() for loss in losses],
    }


def main():
    actual = {
        "attacks": {name: compute_attack_result(name) for name in ATTACKS.names() if ATTACKS[name].version},
        "training": {spec.name: compute_training_result(spec) for spec in list_pretrained_specs()},
    }
    for section, entries in json.loads(GOLDEN_PATH.read_text()).items():
        for name, expected in entries.items():
            if (entry := actual[section].get(name)) and entry["version"] == expected["version"]:
                if not has_same_values(name, entry, expected):
                    sys.exit(f"The results of {name} changed, but its version didn't.")
                actual[section][name] = expected
    sections = [
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for section, entries in actual.items()
    ]
    GOLDEN_PATH.write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
