"""Kinds of fault that users of similar tools have met."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, csv_files, exact_distances, executor, fooled, linear_problem, tables, untargeted
from PIL import Image
from torch import nn

from rejectbench import BadInput, Classifier, evaluate, load_weights, register_attack
from rejectbench.attacks.base import ATTACKS
from rejectbench.bench.report.uncertainty import auroc
from rejectbench.hashing import compute_hash


@pytest.fixture
def truth(problem):
    return (exact_distances(*problem, "linf") < 0.01).tolist()


def test_model_state(problem):
    _, x, _ = problem
    network = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(108, 10))
    y = network.eval()(x).argmax(dim=1)
    expected = fooled(network, x, y, attacks="pgd")
    network.train()[0].eval().bias.requires_grad_(False)

    def state():
        parameters = [(weight.grad, weight.requires_grad, weight.stride()) for weight in network.parameters()]
        return (
            compute_hash(dict(network.state_dict())),
            parameters,
            [part.training for part in network.modules()],
            compute_hash(torch.get_rng_state()),
        )

    before = state()
    assert fooled(network, x, y, attacks="pgd") == expected
    assert state() == before


def test_input_range(problem, truth):
    network, x, y = problem
    with pytest.raises(BadInput, match=r"pixels in \[0,1\].*mean=.*std="):
        evaluate(network, (x - 0.5) / 0.25, y)
    assert fooled(Classifier(Wrapped(network, lambda z: z * 0.25 + 0.5), mean=0.5, std=0.25), x, y) == truth


@pytest.mark.parametrize(
    "after",
    [
        lambda s: (s, s[:, :3] * 2),
        lambda s: {"features": s[:, :3], "logits": s},
        lambda s: SimpleNamespace(logits=s),
        lambda s: s[:, :, None, None],
        lambda s: s.squeeze(),
        lambda s: s.softmax(dim=1),
        lambda s: s.log_softmax(dim=1),
        lambda s: (1e4 * s).softmax(dim=1),
        lambda s: 1e4 * s,
        lambda s: 1e-6 * s,
    ],
)
def test_output_type_meaning_and_saturation(problem, truth, after):
    network, x, y = problem
    assert fooled(Wrapped(network, after=after), x, y) == truth


@pytest.mark.parametrize(
    "after",
    [
        lambda s: {"a": s, "b": s},
        lambda s: (torch.cat([-s, -s], dim=1), s),
        lambda s: (-s, s),
        lambda s: s[:, 0],
        lambda s: "cat",
    ],
)
def test_an_ambiguous_output_says_what_to_return(problem, after):
    with pytest.raises(BadInput, match="Return"):
        tables(Wrapped(problem[0], after=after), *problem[1:])


def test_nan_gradients(problem):
    network, x, _ = problem
    x = x.square().index_fill(3, torch.tensor([0]), 0)
    model = Wrapped(network, torch.sqrt)
    result = tables(model, x, model(x).argmax(dim=1), attacks=["audit", "ga"])
    assert "error" not in set(result["records"].outcome) and result["leaderboard"].accepted_errors[0] > 10
    assert result["flags"].set_index("flag")["count"]["NaN gradients"] == 64


def test_nan_scores_never_count_as_robust(problem):
    network, x, _ = problem
    x = (x * 16).round() / 16
    brittle = Wrapped(network, lambda z: torch.where((z * 16).round() == z * 16, z, torch.nan))
    result = tables(brittle, x[:8], network(x[:8]).argmax(dim=1), attacks=["audit", "pgd"])
    records = result["records"].query("goal == 'untargeted'")
    assert set(records.outcome) == {"error"} and result["leaderboard"].risk_pct[0] == "error"


@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_class_count(classes):
    result = tables(*linear_problem(classes=classes, inputs=4), attacks=["audit", "fgsm", "ddn"], eps=0.2)
    assert result["leaderboard"].accepted_errors[0] == 4
    assert (result["records"].goal == "targeted").sum() == 4 * min(9, classes - 1)


def test_one_input(problem, truth):
    network, x, y = problem
    records = tables(network, x[:1], y[:1], attacks=ATTACKS.names())["records"]
    assert "error" not in set(records.outcome)
    assert (records.query("attack == 'audit' and goal == 'untargeted'").outcome == "fooled").tolist() == truth[:1]


@pytest.mark.parametrize(("rows", "inputs"), [(1, 9), (7, 20), (8, 9), (64, 64)])
def test_batch_edges_and_coupling(problem, truth, rows, inputs):
    network, x, y = problem
    model = executor(network, x)
    model.chunked.rows = rows
    points = ATTACKS["audit"](model, x[:inputs], untargeted(y[:inputs], eps=0.01)).points
    assert (network(points).argmax(dim=1) != y[:inputs]).tolist() == truth[:inputs]


def test_a_model_that_mixes_its_batch_is_flagged(problem):
    coupled = Wrapped(problem[0], lambda x: x - x.mean() + 0.5 + 0.3 * (x - x.mean(dim=0)))
    assert "batch dependent" in set(tables(coupled, *problem[1:], attacks="pgd")["flags"].flag)


def test_nothing_to_attack(problem):
    network, x, y = problem
    with pytest.warns(UserWarning, match="at chance"):
        (row,) = evaluate(network, x, (y + 1) % 10, eps=0.01)["untargeted"].itertuples()
    assert (row.inputs, row.fooled) == (0, 0) and math.isnan(row.success_pct)


def test_definitions():
    """Two wrong, three that only gradients break, three that only search breaks, and two that hold."""
    x = torch.full((10, 1, 8, 8), 0.5)
    x[:, 0, 0, 0] = torch.tensor([0.9, 0.9, 0.55, 0.55, 0.55, 0.1, 0.1, 0.1, 0.1, 0.1])
    x[:, 0, 0, 1] = torch.tensor([0.1] * 5 + [0.55] * 3 + [0.1] * 2)

    def scores(flat):
        lead = torch.maximum(flat[:, 0], flat[:, 1].detach()) - 0.6
        return torch.stack([-lead, lead], dim=1)

    (row,) = tables(Wrapped(nn.Flatten(), after=scores), x, torch.zeros(10), eps=0.1)["leaderboard"].itertuples()
    assert (row.at_risk, row.clean_accuracy_pct) == (8, 80)


def test_units(problem):
    assert tables(*problem, eps="8/255", attacks="pgd:steps=1")["records"].eps[0] == 8 / 255
    assert not any(fooled(*problem, eps=0))
    for eps, message in ((8, "8/255"), (-1, "from 0"), ("nan", "from 0"), (math.nan, "from 0"), ("1/0", "from 0")):
        with pytest.raises(BadInput, match=message):
            tables(*problem, eps=eps)


def test_budget(problem):
    network, x, y = problem
    register_attack("edge", lambda model, x, goal: x + 8 / 255)
    register_attack("cheat", lambda model, x, goal: x + 2 * goal.eps * model.climb(x, goal)[1].sign())
    result = tables(network, (x * 255).round() / 255, y, eps="8/255", attacks=["edge", "cheat"])
    records = result["records"][result["records"].clean_prediction == result["records"].label]
    assert "error" not in set(records.outcome[records.attack == "edge"])
    assert set(records.note[records.attack == "cheat"]) == {"the candidate is outside the budget"}
    assert result["untargeted"].set_index("attack").success_pct["cheat"] == "error"


def test_quantisation(project, cli, problem):
    cli("run --models mine.py:plain --data tiny.npz --attacks ddn --samples 20 --out out")
    assert "20 of 20 PNG files" in cli("verify out --png images").out
    listed = pd.read_csv("images/images.csv")
    saved = torch.stack([torch.tensor(np.array(Image.open(Path("images", file))))[None] / 255 for file in listed.file])
    still_wrong = problem[0](saved).argmax(dim=1) != problem[2][listed["index"].tolist()]
    assert (listed.holds_after_rounding == "yes").tolist() == still_wrong.tolist() and still_wrong.all()


@pytest.mark.parametrize("attack", ["ddn", "ddn-linf", "lbfgs"])
def test_boundary_ties(problem, attack):
    network, x, y = problem
    points = ATTACKS[attack](executor(network, x), x, untargeted(y, ATTACKS[attack].norms[0]))
    alone = torch.cat([network(point[None]) for point in points])
    assert (alone.argmax(dim=1) != y).all() and (network(points).argmax(dim=1) != y).all()


@pytest.mark.parametrize("shape", [(1, 8, 40), (3, 1, 1), (12,), (2, 6), (1, 2, 3, 4)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_shape(shape, norm):
    problem = linear_problem(shape, classes=3, inputs=8)
    eps = float(exact_distances(*problem, norm).sort().values[3:5].mean())
    assert sum(fooled(*problem, norm=norm, eps=eps)) == 4


def test_memory(problem, truth):
    def small_batches_only(x):
        if len(x) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert fooled(Wrapped(problem[0], small_batches_only), *problem[1:]) == truth


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_precision(problem, truth, dtype):
    result = tables(problem[0].to(dtype), *problem[1:])
    assert result["accuracy"]["dtype"][0] == str(dtype).removeprefix("torch.")
    assert (
        result["records"].linf.max() <= 0.01 + 1e-6 and abs(result["leaderboard"].accepted_errors[0] - sum(truth)) <= 4
    )


def test_checkpoint(problem, tmp_path):
    network, x, _ = problem
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in network.state_dict().items()}}, "good.pt"
    )
    assert torch.equal(load_weights(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), "good.pt")(x), network(x))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "good.pt").read_bytes()[:500])
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    torch.save(network, "pickled.pt")
    torch.save({"1.weight": network[1].weight}, "partial.pt")
    for name in ("cut.pt", "page.pt", "pickled.pt", "partial.pt", "absent.pt"):
        with pytest.raises(BadInput, match=name):
            load_weights(network, name)


def test_random_model(problem):
    network, x, y = problem
    distances = exact_distances(*problem, "linf")[:16]
    noisy = Wrapped(network, lambda x: x + 0.1 * torch.randn_like(x))
    result = tables(noisy, x[:16], y[:16], eps=0.015, attacks="audit:effort=0.3")
    broken = torch.tensor((result["records"].query("goal == 'untargeted'").outcome == "fooled").tolist())
    assert "random" in result["leaderboard"]["flags"][0]
    assert broken[distances < 0.01].all() and not broken[distances > 0.025].any()


@pytest.mark.parametrize(
    "before", [lambda x: (255 * x).round() / 255, torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy())]
)
def test_no_gradient(problem, truth, before):
    result = tables(Wrapped(problem[0], before), *problem[1:], attacks=["audit", "fgsm"])
    assert result["untargeted"]["flags"].str.contains("zero gradients").all()
    assert result["leaderboard"].accepted_errors[0] >= sum(truth) - 4


def test_provenance(project, cli, monkeypatch):
    command = "run --models mine.py:build --data tiny.npz --attacks audit lbfgs --samples 8"
    for out, eps in (("first", "8/255"), ("second", "8/255"), ("other", "0.031")):
        monkeypatch.setenv("REJECTBENCH_CACHE", f"cache-{out}")
        assert cli(f"{command} --eps {eps} --out {out}").status == 0
    assert csv_files("first") == csv_files("second")
    assert cli("compare first other").status == 2


def test_abstention():
    network = Wrapped(nn.Flatten(), after=lambda x: 10 * torch.stack([0.5 - x.mean(dim=1), x.mean(dim=1) - 0.5], dim=1))
    x = torch.tensor([0.3, 0.7]).view(2, 1, 1, 1).expand(2, 1, 8, 8)
    (row,) = tables(Classifier(network, 1.5), x, torch.tensor([0, 1]), eps=0.1)["leaderboard"].itertuples()
    assert (row.accepted_errors_pct, row.forced_rejections_pct, row.risk_pct) == (0, 100, 0)


def test_trivial_defence(project, cli):
    command = "run --models mine.py:build mine.py:plain --data tiny.npz --attacks audit --eps 0.2 --samples 24 --out"
    cli(f"{command} base")
    (project / "mine.py").write_text((project / "mine.py").read_text().replace("= 0.5", "= 1e9"))
    ranking = [line.split() for line in cli(f"{command} new").out.splitlines() if "mine.py" in line]
    assert ranking[-1][:4] == ["2", "mine.py:build", "0.00", "0.00"]
    compared = cli("compare base new")
    assert compared.status == 1 and "lost coverage" in compared.out


@pytest.mark.parametrize(
    ("confidence", "message"), [(lambda s: -s.amax(dim=1), "negate"), (lambda s: 0 * s[:, 0], "same for every")]
)
def test_score_direction(problem, confidence, message):
    network, x, y = problem
    with pytest.warns(UserWarning, match=message):
        evaluate(Classifier(network, -3, confidence), x, y, attacks="pgd:steps=1")
    assert auroc(np.zeros(5), np.zeros(7)) == 0.5


def test_a_crash_doesnt_look_robust(project, cli):
    (project / "crash.py").write_text(
        "from rejectbench import register_attack\nregister_attack('crash', lambda *_: 1 / 0)\n"
    )
    finished = cli(
        "run --models mine.py:build --data tiny.npz --plugin crash.py --attacks crash pgd --eps 0.01 --out out"
    )
    table = pd.read_csv("out/untargeted.csv").set_index("attack")
    assert finished.status == 2 and "crash on mine.py:build" in finished.err and "ZeroDivisionError" in finished.err
    assert table.success_pct["crash"] == "error" and float(table.success_pct["pgd"]) > 0
