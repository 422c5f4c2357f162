"""The executor's speed-ups keep the model's function, and tensors stay on their device."""

import dataclasses
import weakref

import pytest
import torch
from helpers import Wrapped, assert_same_function, executor, fooled, linear_problem, needs_bfloat16, untargeted
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from rejectbench import Classifier, ModelSpec, Recipe, calibrate, load
from rejectbench.attacks import noise
from rejectbench.attacks.balls import BALLS
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.engine import executor as executor_module
from rejectbench.attacks.engine import loops
from rejectbench.attacks.engine.fast_copy import fast_copy
from rejectbench.bench.harness import model as model_module
from rejectbench.models.graphs import Replayed
from rejectbench.models.networks import convnet
from rejectbench.models.training import train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
QUICK = {
    "audit": {"effort": 0.2},
    "pgd": {"steps": 12},
    "lbfgs": {"solves": 2},
    "igsa": {"epsilons": 5},
    "ddn": {"steps": 20},
    "ddn-linf": {"steps": 20},
}


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(64, 10)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.norm(self.conv(x))), 2)
        return self.linear(x.view(x.size(0), -1))


def test_a_users_network_is_rewritten(problem):
    classifier, x = Classifier(HandWritten()), problem[1]
    fast = fast_copy(classifier, x[:8])
    kinds = {type(layer).__name__ for layer in fast.modules()}
    assert "PooledConv" in kinds and "BatchNorm2d" not in kinds
    assert_same_function(fast, classifier, x)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("before", [StraightThrough.apply, lambda x: x if x.sum() > 0 else -x, lambda x: x.mul_(2)])
def test_a_rewrite_that_doesnt_suit_is_dropped(problem, before):
    classifier, x = Classifier(Wrapped(HandWritten(), before)), problem[1]
    assert_same_function(fast_copy(classifier, x[:8]), classifier, x)


def test_a_failed_compile_falls_back(problem, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: 1 / 0)
    assert_same_function(fast_copy(Classifier(problem[0]), problem[1][:8], compiled=True), problem[0], problem[1])


@needs_bfloat16
def test_searching_in_bfloat16_is_no_weaker(mnist, monkeypatch):
    case = (load("cnn-robust"), mnist.test.x[:16] / 255, mnist.test.labels[:16])
    monkeypatch.setattr(executor_module, "bfloat16_is_faster", lambda device: False)
    exact = fooled(*case, attacks="pgd:steps=20", eps=0.4)
    monkeypatch.setattr(executor_module, "bfloat16_is_faster", lambda device: True)
    model = executor(*case[:2])
    assert model.rough is not model
    assert sum(fooled(*case, attacks="pgd:steps=20", eps=0.4)) >= sum(exact) > 0


def test_only_the_latest_fast_copies_are_kept(problem, monkeypatch):
    monkeypatch.setattr(model_module, "_MOST_PREPARED_WEIGHTS", 1500)  # room for two
    models = [model_module.Model(name, Classifier(problem[0]), problem[1]) for name in "abc"]
    executors = [weakref.ref(model.executor(torch.device("cpu")).rough) for model in models]
    assert [reference() is None for reference in executors] == [True, False, False]


@given(st.sampled_from(list(BALLS)), st.floats(0, 3), st.integers(0, 1000))
def test_projection_lands_in_the_ball_and_the_box(norm, eps, seed):
    x, ball = noise.uniform(torch.arange(5) + seed, 30).round(decimals=1), BALLS[norm](eps)
    for points in (ball.project(x + 3 * torch.randn(5, 30), x), ball.random_point(x, torch.arange(5))):
        assert ball.distance(points, x).max() <= eps + 1e-6 and points.min() >= 0 and points.max() <= 1


def quick_attack(name):
    return dataclasses.replace(ATTACKS[name], **QUICK.get(name, {}))


def points_of(name, model, x, y):
    attack = quick_attack(name)
    found = attack(model, x, untargeted(y, attack.norms[0], 0.02 if attack.bounded else torch.inf))
    return getattr(found, "points", found)


@pytest.mark.parametrize("name", ATTACKS.names())
def test_no_tensor_is_made_on_the_default_device(name):
    """With "meta" as the default, a tensor made without a device can't mix with the inputs, as on a GPU."""
    _, x, y = linear_problem(inputs=6)
    classifier = calibrate(convnet((1, 8, 8), 10), x, coverage=0.8, per_class=True)
    y = classifier.scores(x).argmax(dim=1)
    expected = points_of(name, executor(classifier, x), x, y)
    with torch.device("meta"):
        assert torch.equal(points_of(name, executor(classifier, x), x, y), expected)


@pytest.mark.parametrize("name", ["audit", "pgd", "lbfgs", "igsa", "ddn"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_steps_never_wait_for_the_host(name, norm, problem, monkeypatch):
    """A CUDA graph can't hold a step that reads a tensor's value or copies one from the host."""
    network, x, y = problem
    calls = set()

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.add(func.__name__)
            return func(*args, **kwargs or {})

    def recorded(self, *inputs):
        with Recording():
            return self._step(*inputs)

    model, attack = executor(calibrate(network, x, coverage=0.8, per_class=True), x), quick_attack(name)
    monkeypatch.setattr(Replayed, "__call__", recorded)
    attack(model, x[:4], untargeted(y[:4], norm, 0.01 if attack.bounded else torch.inf))
    waiting = {
        "item",
        "tolist",
        "nonzero",
        "unique",
        "__bool__",
        "__int__",
        "__index__",
        "__float__",
        "cpu",
        "tensor",
        "new_tensor",
    }
    assert calls and calls & waiting == set()


@pytest.mark.parametrize("name", ["audit", "pgd"])
def test_dropping_rows_late_changes_nothing(name, problem, monkeypatch):
    network, x, y = problem
    expected = points_of(name, executor(network, x), x, y)
    monkeypatch.setattr(loops, "_rounded_up", lambda rows, on_cpu: 10**6)
    torch.testing.assert_close(points_of(name, executor(network, x), x, y), expected)


@needs_cuda
def test_cuda_replays_a_step():
    replayed = Replayed(lambda x: (x * 2,))
    for number in range(8):
        assert replayed(torch.full((3,), number, device="cuda"))[0].tolist() == [2 * number] * 3
    assert replayed._graphs


@needs_cuda
@pytest.mark.parametrize("name", ATTACKS.names())
def test_cuda_gives_the_cpus_verdicts(name, mnist):
    arguments = (load("rbf-ml@98"), mnist.test.x[:20] / 255, mnist.test.labels[:20])
    on_cpu, on_gpu = (fooled(*arguments, attacks=name, eps=0.1, device=device) for device in ("cpu", "cuda"))
    assert sum(ours != theirs for ours, theirs in zip(on_cpu, on_gpu, strict=True)) <= 2


@needs_cuda
def test_cuda_trains(mnist):
    x, labels = mnist.held_out
    network = train(ModelSpec("m", convnet, recipe=Recipe(epochs=3)), x, labels, 10, torch.device("cuda", 0))
    assert (network(x / 255).argmax(dim=1) == labels).float().mean() > 0.9
