"""The reject-aware attacks, and the checks on them."""

import pytest
import torch
from helpers import Wrapped, exact_distances, executor, fooled, tables, untargeted
from torch import nn

from rejectbench import Classifier, calibrate, evaluate, load, register_attack, softmax_confidence
from rejectbench.attacks import audit
from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.square import square, stripes

EPS = {"linf": 0.01, "l2": 0.06}


@pytest.mark.parametrize("norm", EPS)
def test_the_audit_breaks_exactly_what_can_be_broken(problem, norm):
    truth = (exact_distances(*problem, norm) < EPS[norm]).tolist()
    assert 10 < sum(truth) < 54
    assert fooled(*problem, norm=norm, eps=EPS[norm]) == truth
    by_pgd = fooled(*problem, norm=norm, eps=EPS[norm], attacks="pgd")
    assert sum(by_pgd) >= sum(truth) - 3


@pytest.mark.parametrize("norm", EPS)
def test_square_alone_breaks_most(problem, norm):
    network, x, y = problem
    goal = untargeted(y, norm, EPS[norm])
    found = square(executor(network, x), x, goal, stripes(x, goal), 1500, (0.3, 0.002))
    assert goal.ball.distance(found.points, x).max() <= EPS[norm] + 1e-6
    assert (found.margins > 0).sum() >= 0.8 * (exact_distances(*problem, norm) < EPS[norm]).sum()


@pytest.mark.parametrize(("attack", "norm"), [("ddn", "l2"), ("ddn-linf", "linf")])
def test_minimum_distances_are_the_exact_ones(problem, attack, norm):
    result = tables(*problem, attacks=attack)
    ratios = result["records"][norm] / exact_distances(*problem, norm).numpy()
    assert ratios.min() >= 0.999 and ratios.median() < 1.005 and ratios.max() < 1.1
    assert result["error_curves"].accepted_errors_pct.iloc[-1] == 100


def test_the_minimum_distance_is_no_more_than_the_audit_needs():
    """Searches that start from another class's image stall far away on this model."""
    records = evaluate("duq", attacks=["ddn-linf", "audit"], eps=0.1, samples=6)["records"]
    fooled_by = records[(records.goal == "untargeted") & (records.outcome == "fooled")].groupby("attack").linf
    assert fooled_by.size().tolist() == [6, 6] and fooled_by.max()["ddn-linf"] < 0.1


def test_in_l2_focused_steps_break_a_network_that_ignores_small_changes(mnist, monkeypatch):
    classifier, x = load("rbf-certified"), mnist.held_out.x[:100] / 255
    model, goal = executor(classifier, x), untargeted(mnist.held_out.labels[:16], "l2", 1.35)

    def broken():
        return goal.reached(classifier.predict(audit.Audit()(model, x[:16], goal).points)).sum()

    focused = broken()
    monkeypatch.setattr(audit, "_FOCUS", {})
    assert focused >= broken() + 2


def test_the_papers_best_model_falls_though_a_blind_attack_says_otherwise():
    (row,) = evaluate("rbf-ml-noise0.2@95", eps=0.3, samples=100)["leaderboard"].itertuples()
    assert row.accepted_errors >= 99 and row.blind_errors_pct < 20


def test_a_larger_eps_never_shows_fewer_errors(problem):
    records = tables(*problem, attacks="pgd:steps=1", eps=[0, 0.005, 0.01, 0.011, 0.012])["records"]
    broken = records.assign(fooled=records.outcome == "fooled").pivot(index="index", columns="eps", values="fooled")
    assert (
        (broken.astype(int).diff(axis=1).iloc[:, 1:] >= 0).all(axis=None)
        and not broken[0].any()
        and broken[0.012].any()
    )


def test_the_scale_of_scores_and_of_confidence_changes_nothing(problem):
    network, x, y = problem
    plain = fooled(Classifier(network, 0.3, softmax_confidence), x, y, eps=0.015)
    assert 5 < sum(plain) < sum(fooled(network, x, y, eps=0.015))
    assert fooled(Classifier(network, 3e5, lambda s: 1e6 * softmax_confidence(s)), x, y, eps=0.015) == plain
    assert fooled(Classifier(Wrapped(network, after=lambda s: s.softmax(dim=1)), 0.3), x, y, eps=0.015) == plain
    shifted = Classifier(Wrapped(network, after=lambda s: 300 * s - 1000), 300 * 2 - 1000)
    assert fooled(shifted, x, y) == fooled(Classifier(network, 2), x, y)


def test_a_separate_detector_must_be_satisfied_too():
    # Class 1 needs the first pixel above 0.55; the detector needs the second above 0.58.
    network = Wrapped(nn.Flatten(), after=lambda x: torch.stack([0.55 - x[:, 0], x[:, 0] - 0.55], dim=1))
    classifier = Classifier(network, 5800, detector=lambda x: 1e4 * x.flatten(1)[:, 1])
    x, y = torch.full((4, 1, 2, 2), 0.5), torch.zeros(4, dtype=torch.long)
    assert not any(fooled(classifier, x, y, eps=0.07)) and all(fooled(classifier, x, y, eps=0.09))


def test_a_result_doesnt_depend_on_the_other_inputs(problem):
    network, x, y = problem
    model, goal = executor(calibrate(network, x, coverage=0.9), x), untargeted(y, eps=0.012)
    together = ATTACKS["audit"](model, x, goal).points
    apart = torch.cat([ATTACKS["audit"](model, x[rows], goal[rows]).points for rows in (slice(9), slice(9, None))])
    assert torch.equal(model.predict(together), model.predict(apart))


def flags(model, x, y, **options):
    return set(tables(model, x, y, **options)["flags"].flag)


def test_a_sound_model_has_no_flag(problem):
    assert flags(*problem, attacks=["audit", "pgd"]) == set()


def test_misleading_gradients_are_flagged(problem):
    network, x, y = problem
    backwards = Wrapped(network, before=lambda x: 2 * x.detach() - x)
    assert "gradient-free wins" in flags(backwards, x, y)


def test_a_substitute_gradient_restores_the_attack(problem):
    network, x, y = problem
    blocked = Wrapped(network, before=torch.Tensor.detach)
    assert flags(Classifier(blocked, substitute=network), x, y) == set()
    assert fooled(Classifier(blocked, substitute=network), x, y, attacks="pgd") == fooled(*problem, attacks="pgd")


class Trapdoor(nn.Module):
    """Answers class 0, unless every pixel is near 0.6."""

    def forward(self, x):
        opened = ((x - 0.6).abs().flatten(1).amax(dim=1) < 0.01).float()
        return torch.stack([1 - opened, opened], dim=1)


def test_what_the_audit_cant_find_is_flagged_three_ways():
    x, y = torch.full((4, 1, 8, 8), 0.5), torch.zeros(4, dtype=torch.long)
    guide = Wrapped(nn.Flatten(), after=lambda x: torch.stack([0.5999 - x.mean(dim=1), x.mean(dim=1) - 0.5999], dim=1))
    register_attack("informed", lambda model, x, goal: x + 0.1)
    raised = tables({"trapdoor": Trapdoor(), "guide": guide}, x, y, eps=0.1, attacks=["audit", "informed"])["flags"]
    assert set(raised.model) == {"trapdoor"}
    assert set(raised.flag) == {"zero gradients", "transfer wins", "other attack wins", "unbounded attack fails"}


def test_an_attack_that_is_cut_short_is_flagged(problem):
    register_attack("audit-short", audit.Audit(rounds=(audit.Round("apgd", 2, "clean", 0, size=0.2),)))
    assert "still improving" in flags(*problem, attacks="audit-short", eps=0.02)


def test_a_stalled_minimum_distance_attack_is_flagged_and_outdone(problem):
    stalled = "ddn:short_steps=1,steps=1,escapes=1,queries=1"
    alone, helped = (tables(*problem, attacks=[stalled, *others]) for others in ([], ["lbfgs"]))
    assert helped["distances"].median_distance[0] < 0.8 * alone["distances"].median_distance[0]
    assert set(helped["flags"].flag) == {"nearer attack wins"}
