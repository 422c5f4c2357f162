"""A model is evaluated as it was written, or refused; and it is unchanged afterwards."""

import copy
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, evaluate_row, exact_distances, fooled, linear_problem, tables
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from rejectbench import BadInput, Classifier, Condition, RBFHead, calibrate, evaluate, softmax_confidence
from rejectbench.hashing import compute_hash
from rejectbench.models.randomness import is_randomized

BRIEF = {"attacks": "pgd:steps=2"}


def get_expected_errors(problem):
    return (exact_distances(*problem, "linf") < 0.01).tolist()


def export_network(network, x):
    return torch.export.export(network, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()


EQUIVALENT_FORMS = {
    "exported": export_network,
    "compiled": lambda network, x: torch.compile(network, backend="eager"),
    "inference tensors": lambda network, x: torch.inference_mode()(copy.deepcopy)(network),
    "traced": lambda network, x: torch.fx.symbolic_trace(network),
    "reentrant checkpoint": lambda network, x: Wrapped(
        nn.Identity(), lambda x: checkpoint(network, x, use_reentrant=True)
    ),
    "with features": lambda network, x: Wrapped(network, after=lambda scores: (scores, scores.repeat(1, 2))),
    "with predictions": lambda network, x: Wrapped(network, after=lambda scores: (scores, scores.argmax(dim=1))),
    "per-pixel mean": lambda network, x: Classifier(Wrapped(network, lambda z: z + x[0]), mean=x[0]),
    "per-position std": lambda network, x: Classifier(Wrapped(network, lambda z: z * x[0, 0]), std=x[0, 0]),
    "channels last": lambda network, x: Classifier(Wrapped(network, lambda z: z.permute(0, 3, 1, 2)), layout="NHWC"),
    "cuDNN flags": lambda network, x: Wrapped(network, torch.backends.cudnn.flags(enabled=False)(lambda z: z)),
    "rule-free inner classifier": lambda network, x: nn.Sequential(Classifier(network)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_equivalent_model_gives_same_verdicts(form):
    network, x, y = problem = linear_problem((3, 5, 6), inputs=24)
    result = tables(EQUIVALENT_FORMS[form](network, x), x, y, attacks="audit:effort=0.3")
    records = result["records"].query("goal == 'untargeted'")
    assert (records.outcome == "fooled").tolist() == get_expected_errors(problem) and result["flags"].empty


@settings(max_examples=6)
@given(st.floats(0.01, 100), st.floats(-50, 50), st.sampled_from(["threshold", "per class", "detector", "column"]))
def test_equivalent_rule_gives_same_verdicts(scale, offset, form):
    network, x, y = linear_problem(classes=4, inputs=16)
    scaled, threshold = Wrapped(network, after=lambda scores: scale * scores + offset), scale * 1.5 + offset
    classifiers = {
        "threshold": Classifier(scaled, threshold),
        "per class": Classifier(scaled, conditions=[Condition(np.full(4, threshold))]),
        "detector": Classifier(network, threshold, detector=lambda x: scaled(x).amax(dim=1)),
        "column": Classifier(
            Wrapped(scaled, after=lambda s: nn.functional.pad(s, (1, 0), value=threshold)), reject_column=0
        ),
    }
    options = {"attacks": "audit:effort=0.3", "eps": 0.02}
    assert fooled(classifiers[form], x, y, **options) == fooled(Classifier(network, 1.5), x, y, **options)


class ShiftingClassifier(Classifier):
    def forward(self, x):
        return super().forward(x.roll(1, dims=3))


class Recurrent(nn.Module):
    state = 0

    def forward(self, x):
        self.state = 0.5 * self.state + 0.5 * x.detach()
        return x + self.state


@pytest.mark.parametrize(
    ("create_model", "cause"),
    [
        (lambda network: nn.Sequential(nn.Identity(), Classifier(network, 1.0)), "contains a Classifier"),
        (lambda network: Wrapped(nn.Identity(), Classifier(network, 1.0).__call__), "contains a Classifier"),
        (ShiftingClassifier, "overrides forward"),
        (lambda network: Wrapped(network, after=lambda s: {"logits": s, "trust": s[:, :1]}), "'trust' has one value"),
        (lambda network: Classifier(network, detector=lambda x: x.mean((1, 2, 3))), "no threshold"),
        (lambda network: Wrapped(network, after=lambda s: torch.cat([s, 9 + s[:, :1]], dim=1)), "last output column"),
        (lambda network: nn.Sequential(Recurrent(), network), "stateful"),
        (lambda network: Classifier(network, mean=torch.zeros(3, 3)), "mean has shape"),
        (lambda network: Wrapped(network, lambda x: sys.exit(3)), "sys.exit"),
    ],
)
def test_model_that_cannot_be_honored_is_refused(problem, create_model, cause):
    with pytest.raises(BadInput, match=cause):
        tables(create_model(problem[0]), *problem[1:], **BRIEF)


def test_returned_confidence_works_as_detector(problem):
    network, x, y = problem
    paired = Wrapped(network, after=lambda scores: (scores, scores[:, 0]))
    row = evaluate_row(Classifier(paired, 0.0, detector=lambda x: paired(x)[1]), x, y, **BRIEF)
    assert row.coverage_pct == pytest.approx(100 * (network(x)[:, 0] >= 0).float().mean())


def test_detector_reads_activations_of_hook_and_attribute(problem):
    network, x, y = problem
    expected = fooled(Classifier(network, 0.0, detector=lambda x: network(x)[:, 0]), x, y, eps=0.02)
    stash = {}
    stashing = Wrapped(network, after=lambda scores: stash.update(scores=scores) or scores)
    assert fooled(Classifier(stashing, 0.0, detector=lambda x: stash["scores"][:, 0]), x, y, eps=0.02) == expected
    network[1].register_forward_hook(lambda layer, inputs, scores: stash.update(scores=scores))
    assert fooled(Classifier(network, 0.0, detector=lambda x: stash["scores"][:, 0]), x, y, eps=0.02) == expected


def test_detector_may_take_gradient_without_enabling_it(problem):
    network, x, y = problem

    def compute_gradient_norm(x):
        x = x.detach().requires_grad_()
        network(x).logsumexp(dim=1).sum().backward()
        return x.grad.flatten(1).norm(dim=1)

    threshold = float(compute_gradient_norm(x).quantile(0.25))
    network.zero_grad()
    result = tables(Classifier(network, threshold, detector=compute_gradient_norm), x, y, **BRIEF)
    assert result["accuracy"].coverage_pct[0] == 75 and network[1].weight.grad is None


def test_modes_of_rule_modules(problem):
    network, x, y = problem
    head = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(), nn.AdaptiveMaxPool1d(1))
    expected = Classifier(network, 2.0).predict(x)
    for classifier in (Classifier(network, 2.0, head), Classifier(network, 2.0, lambda scores: head(scores))):
        assert torch.equal(classifier.predict(x), expected)
        row = evaluate_row(classifier, x, y, **BRIEF)
        assert row.coverage_pct == pytest.approx(100 * (expected >= 0).float().mean()) and not row["flags"]
        assert head.training and not head[0].num_batches_tracked
    assert not Classifier(network, 2.0, head).eval().conditions[0].confidence.training


def test_submodule_in_training_mode_stays_so_only_in_eval_network(problem):
    network, x, y = problem
    model = nn.Sequential(nn.Dropout(0.01), network)
    assert not evaluate_row(model, x[:4], y[:4], eps=0, **BRIEF)["flags"]
    model.eval()[0].train()
    row = evaluate_row(model, x[:4], y[:4], eps=0, **BRIEF)
    assert "random" in row["flags"] and row.not_ruled_out_pct == "not certifiable"


@pytest.mark.parametrize(
    "sample_noise",
    [
        lambda generator=torch.Generator(): torch.rand((), generator=generator),  # noqa: B008
        lambda: torch.rand(()),
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda generator=np.random.default_rng(0): generator.random(),  # noqa: B008
    ],
)
def test_hard_vote_over_noise_is_randomized(problem, sample_noise):
    network, x, _ = problem
    voting = Wrapped(network, lambda x: x + 1e-9 * sample_noise(), lambda s: (s == s.amax(dim=1, keepdim=True)).float())
    assert is_randomized(Classifier(voting), x[:4]) and not is_randomized(Classifier(network), x[:4])


class RunningMean(nn.Module):
    """Updates its buffers in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("call_count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        output = x - self.mean
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        self.call_count += 1
        return output


class MergingAdapter(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -0.37 if mode else 0.37
            self.is_merged = not mode
        return super().train(mode)


class WeightClipping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def test_every_forward_pass_starts_from_given_buffers(problem):
    network, x, y = problem
    assert fooled(nn.Sequential(RunningMean(), network), x, y) == get_expected_errors(problem)


LAYERS = [RunningMean, MergingAdapter, lambda: WeightClipping(8, 8), lambda: nn.BatchNorm2d(1), nn.Dropout2d]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_callers_model_is_unchanged(layers, is_training, only_calibrates):
    network, x, y = linear_problem(inputs=8)
    model = nn.Sequential(*(create_layer() for create_layer in layers), network).train(is_training)
    network[1].weight.grad = torch.ones(10, 64)
    network[1].bias.requires_grad_(False)

    def describe_model():
        attributes = [(module.training, getattr(module, "is_merged", None)) for module in model.modules()]
        parameters = [(id(value), value.grad, value.requires_grad) for value in model.parameters()]
        return compute_hash(dict(model.state_dict()), attributes, parameters, torch.get_rng_state())

    expected, clone = describe_model(), copy.deepcopy(model)
    calibrate(model, x, coverage=1) if only_calibrates else tables(model, x, y, **BRIEF)
    assert describe_model() == expected
    assert torch.equal(model.eval()(x), clone.eval()(x))


def test_process_wide_settings_change_nothing_and_are_restored(problem):
    network, x, y = problem
    expected = get_expected_errors(problem)
    torch.set_default_dtype(torch.float64)
    try:
        model = Wrapped(network.double(), lambda x: x @ torch.eye(8))
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert fooled(model, x, y) == expected
        assert torch.get_default_dtype() == torch.float64 and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_default_dtype(torch.float32)


def test_settings_of_model_file_apply_to_it_alone(project, cli):
    Path("double.py").write_text(
        "import mine, torch\ntorch.set_default_dtype(torch.float64)\ntorch.set_grad_enabled(False)\n"
        "def build(): return mine.build()\n"
    )
    assert (
        cli("run --data tiny.npz --models double.py:build mine.py:build --attacks pgd --eps 0.02 --out out").status == 0
    )
    accuracy, results = (pd.read_csv(f"out/{name}.csv") for name in ("accuracy", "untargeted"))
    assert accuracy["dtype"].tolist() == ["float64", "float32"] and results.fooled[0] == results.fooled[1] > 0


def test_detector_with_wrong_sign_is_reported(problem):
    network, x, y = problem

    def compute_anomaly_score(x):
        return (x - 0.5).square().mean((1, 2, 3))

    with pytest.warns(UserWarning, match="scores noise higher"):
        evaluate(Classifier(network, 0.01, detector=compute_anomaly_score), x, y, **BRIEF)
    evaluate(Classifier(network, -0.03, detector=lambda x: -compute_anomaly_score(x)), x, y, out="out", **BRIEF)
    assert "scores noise higher" not in Path("out/README.md").read_text()


def test_output_function_follows_last_layer(problem):
    _, x, _ = problem
    rbf = nn.Sequential(nn.Flatten(), RBFHead(64, 10))
    scores = rbf(x).detach()
    records = tables(rbf, x, scores.argmax(dim=1), **BRIEF)["records"]
    assert records.clean_log10_confidence.tolist() == pytest.approx(
        (scores.amax(dim=1) / np.log(10)).tolist(), abs=1e-3
    )
    records = tables(nn.Sequential(rbf, nn.Softmax(dim=1)), x, scores.argmax(dim=1), **BRIEF)["records"]
    assert records.clean_log10_confidence.tolist() == pytest.approx(
        softmax_confidence(scores).log10().tolist(), abs=1e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_audit_finds_reachable_targets_among_many_classes(seed):
    """Only one class in twenty can be accepted as an error, and those with large weights start far behind."""
    torch.manual_seed(seed)
    layer, x = nn.Linear(48, 120).requires_grad_(False), 0.3 + 0.4 * torch.rand(30, 48)
    layer.weight.copy_(torch.randn(120, 48) * (0.2 + torch.rand(120, 1)))
    layer.bias.copy_(-0.5 * layer.weight.sum(dim=1) - 0.3 * layer.weight.norm(dim=1))
    y, thresholds = layer(x).argmax(dim=1), torch.where(torch.arange(120) % 20 == 0, -9.0, 9.0)
    classifier = Classifier(layer, thresholds)
    expected = torch.zeros(30, dtype=torch.bool)
    for target in range(0, 120, 20):
        predictions = classifier.predict(x + 0.04 * (layer.weight[target] - layer.weight[y]).sign())
        expected |= (predictions >= 0) & (predictions != y)
    actual = torch.tensor(fooled(classifier, x, y, eps=0.04, attacks="audit:effort=0.3"))
    assert expected.sum() >= 3 and actual[expected].all()
