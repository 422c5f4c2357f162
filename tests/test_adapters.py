"""The Foolbox and ART adapters."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from helpers import executor, linear_problem, tables, untargeted

from rejectbench import BadInput, Classifier, softmax_confidence
from rejectbench.attacks.lookup import find_attacks

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("art", "foolbox"))), reason="needs both libraries"
)


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        ("foolbox:PGD", "linf"),
        ("foolbox:PGD", "l2"),
        ("foolbox:DeepFool", "l2"),
        ("foolbox:CW:steps=60,binary_search_steps=3,initial_const=1", "l2"),
        ("foolbox:DDN", "l2"),
        ("foolbox:HopSkipJump:steps=6", "l2"),
        ("art:APGD:max_iter=10,nb_random_init=1", "linf"),
        ("art:Square:max_iter=250", "linf"),
        ("art:CW:max_iter=5,binary_search_steps=3,initial_const=1", "l2"),
        ("art:SimBA:max_iter=60", "l2"),
    ],
)
def test_library_attack_crosses_reject_region(attack, norm):
    network, x, y = linear_problem(classes=4, inputs=16)
    classifier = Classifier(network, 0.7, softmax_confidence)
    records = tables(classifier, x, y, attacks=attack, norm=norm, eps=0.08 if norm == "linf" else 0.8)["records"]
    assert "error" not in set(records.outcome), records.note.iloc[0]
    assert (records.outcome == "fooled").sum() >= 8 and set(records.norm) == {norm}


@pytest.mark.parametrize(
    "name",
    ["foolbox:FGSM", "foolbox:MIFGSM", "foolbox:BasicIterative", "art:FGSM", "art:MomentumIterativeMethod:max_iter=10"],
)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_step_has_shape_of_named_norm(name, norm):
    """A signed step changes nearly every pixel by the same amount, and an L2 step doesn't."""
    network, x, y = linear_problem(classes=2, inputs=4)
    (attack,) = find_attacks(name, norm).values()
    changes = (attack(executor(network, x), x, untargeted(y, norm, 0.01)) - x).flatten(1).abs()
    assert torch.allclose(changes.median(dim=1).values, changes.amax(dim=1), rtol=0.05) == (norm == "linf")


@pytest.mark.parametrize("name", ["art:NewtonFool", "art:SignOPT:max_iter=2,k=5,num_trial=5", "art:DeepFool"])
def test_l2_minimizer_is_reported_by_distance_in_linf_run(name):
    records = tables(*linear_problem(classes=2, inputs=3), attacks=name, norm="linf")["records"]
    assert set(records.norm) == {"l2"} and records.eps.isna().all() and "fooled" in set(records.outcome)


@pytest.mark.parametrize(
    ("attack", "norm", "cause"),
    [
        ("art:BasicIterativeMethod", "l2", "is an linf attack"),
        ("art:ElasticNet", "linf", "can't run as an untargeted"),
        ("art:CarliniL0Method", "linf", "can't run as an untargeted"),
        ("art:SaliencyMapMethod", "l2", "can't run as an untargeted"),
        ("art:Square", "linf", "needs images"),
        ("art:PGD:max_iter=-1", "linf", "max_iter"),
        ("art:PGD:colour=1", "linf", "The settings are: batch_size"),
        ("foolbox:EAD", "l2", "is an L1 attack"),
        ("foolbox:GenAttack", "linf", "target class"),
        ("foolbox:LinfPGD", "l2", "is an linf attack"),
    ],
)
def test_unsuitable_attack_is_refused_before_run(attack, norm, cause):
    with pytest.raises(BadInput, match=cause):
        tables(*linear_problem((20,), inputs=4), attacks=attack, norm=norm)


@pytest.mark.parametrize(
    ("attack", "package"), [("art:AutoAttack", "multiprocess"), ("foolbox:BrendelBethge", "numba")]
)
def test_missing_package_is_named(attack, package, monkeypatch):
    find_attacks(f"{attack.partition(':')[0]}:PGD", "linf")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BadInput, match=f"pip install {package}"):
        find_attacks(attack, "linf")


def test_library_import_preserves_logging(tmp_path):
    script = (
        "import logging; log = logging.getLogger('mine'); log.addHandler(logging.FileHandler('log', mode='w'))\n"
        "from rejectbench.attacks.lookup import find_attacks\n"
        "find_attacks('art:APGD', 'linf'); find_attacks('foolbox:PGD', 'linf')\n"
        "log.warning('still here'); assert not logging.getLogger().handlers"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "log").read_text() == "still here\n"
