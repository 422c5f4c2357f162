"""The papers' claims, each worked out from the records."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from rejectbench.bench.report import uncertainty
from rejectbench.bench.report.beside_papers import published
from rejectbench.bench.report.leaderboard import at_risk
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.verdicts import FAILS, HOLDS, Finding, auroc_above, lower, opposite, share_between

Claims = Iterator[tuple[str, Finding]]
_MAX_COVERAGE_GAP = 0.01  # on test inputs, between thresholds with equal coverage of the held-out ones
_SWEEPS = ["fgsm", "igsa", "ga"]
_BEST = "rbf-ml-noise0.2@95"


def claims_table(run: Run) -> pd.DataFrame:
    papers = ((1, _accuracy), (1, _paper_attacks), (1, _transfer), (1, _under_audit), (2, _second_paper))
    rows = [(paper, claim, *finding) for paper, claims in papers for claim, finding in claims(run)]
    return pd.DataFrame(rows, columns=["paper", "claim", "verdict", "evidence"])


def find_softmax_baseline(run: Run) -> str:
    """Return the attacked operating point of cnn-robust that has rbf-robust's coverage, or "" if there is none."""
    accepted = (run.answers.prediction >= 0)[run.answers.set == "test"].groupby(run.answers.model).mean()
    names = [name for name in run.records.model.unique() if name.startswith("cnn-robust@cov")]
    gaps = (accepted.reindex(names) - accepted.get("rbf-robust", np.nan)).abs()
    return gaps.idxmin() if (gaps <= _MAX_COVERAGE_GAP).any() else ""


def against_baseline(run: Run) -> pd.DataFrame:
    rows = [
        (
            f"rbf-robust has the lower robust risk at {eps:g}",
            *_lower_risk(run, "rbf-robust", find_softmax_baseline(run), eps),
        )
        for eps in run.manifest["eps"]
    ]
    return pd.DataFrame(rows, columns=["claim", "verdict", "evidence"])


def _records(run: Run, models: list[str] | str, attacks: list[str] | str, goal: str) -> pd.DataFrame:
    records = run.records
    return records[
        records.model.isin(np.atleast_1d(models)) & records.attack.isin(np.atleast_1d(attacks)) & (records.goal == goal)
    ]


def _answers(run: Run, model: str, name: str = "test") -> pd.DataFrame:
    return run.answers[(run.answers.model == model) & (run.answers.set == name)].set_index("index")


def _accuracy(run: Run) -> Claims:
    forms, mistakes, curve = published("paper1_table1"), run.frames["mistakes"], run.frames["lambda_eval"]
    inputs = int(curve.inputs.iloc[0])

    def errors(models: pd.Series | list[str]) -> pd.Series:
        return mistakes[mistakes.model.isin(models)].groupby("index").size().reindex(range(inputs), fill_value=0) / len(
            models
        )

    ml, lenet5 = errors(forms.model[forms.loss == "ml"]), errors(forms.model[forms.loss == "lenet5"])
    yield "The ML loss is more accurate than LeNet5's", lower(ml, lenet5, "error % over Table 1", 100)
    l1, l2 = (errors(forms.model[forms.distance == distance]) for distance in ("l1", "l2"))
    yield "The l1 distance is more accurate than l2", lower(l1, l2, "error % over Table 1", 100)
    cnn = 1 - _answers(run, "cnn").agreement
    yield (
        "Deep-RBF can be more accurate than the CNN",
        lower(errors(["rbf-ml"]), cnn, "error %, rbf-ml against cnn", 100),
    )
    worst = max((errors([f"rbf-softml-lambda{margin}"]) for margin in (50, 200, 1500, 10_000)), key=pd.Series.sum)
    gap = max(0, worst.sum() - errors(["rbf-softml-lambda550"]).sum())
    yield (
        "Accuracy is flat over a wide range of lambda",
        share_between(gap, inputs, 0, 1, "most extra errors for lambda 50 to 10,000 over 550"),
    )
    at_lambda = curve[(curve.margin == 550) & (curve.lambda_eval == 550)].right.iloc[0]
    yield (
        "Setting lambda_eval to lambda gives about 98% accuracy",
        share_between(at_lambda, inputs, 96.5, 99.5, "right at 550"),
    )


def _paper_attacks(run: Run) -> Claims:
    def reached(models: list[str] | str, attacks: list[str] | str = _SWEEPS) -> pd.Series:
        records = _records(run, models, attacks, "targeted")
        return (records.outcome == "fooled").groupby(records["index"]).sum() / np.size(models) / np.size(attacks)

    def family(loss: str, noises: tuple[str, ...] = ("", "-noise0.2"), points: tuple[int, ...] = (98, 95)) -> list[str]:
        return [f"rbf-{loss}{noise}@{point}" for noise in noises for point in points]

    for attack in _SWEEPS:
        for rbf, cnn in ((_BEST, "cnn-noise0.2"), ("rbf-ml@98", "cnn")):
            yield (
                f"{rbf} resists targeted {attack.upper()} better than {cnn}",
                lower(reached(rbf, attack), reached(cnn, attack), "MSpS"),
            )
    pooled, noiseless = "MSpS over FGSM, IGSA and GA", reached(family("ml", ("",)))
    yield ("The ML loss resists better than LeNet5's", lower(reached(family("ml")), reached(family("lenet5")), pooled))
    yield ("The ML loss resists better than SoftML", lower(reached(family("ml")), reached(family("softml")), pooled))
    yield (
        "A stricter threshold resists better",
        lower(reached(family("ml", points=(95,))), reached(family("ml", points=(98,))), pooled),
    )
    yield (
        "Training noise makes deep-RBF resist better",
        lower(reached(family("ml", ("-noise0.2",))), noiseless, pooled),
    )
    yield ("Training noise doesn't help the CNN", opposite(lower(reached("cnn-noise0.2"), reached("cnn"), pooled)))
    yield (
        "Weight decay makes deep-RBF resist worse",
        lower(noiseless, reached(family("ml-decay", ("",))), f"{pooled}, without against with"),
    )

    def lost_confidence(model: str) -> pd.Series:
        fooled = _records(run, model, _SWEEPS, "targeted").query("outcome == 'fooled'")
        return (fooled.clean_log10_confidence - fooled.log10_confidence).groupby(fooled["index"]).mean()

    yield (
        "Deep-RBF loses far more confidence when fooled",
        lower(lost_confidence("cnn"), lost_confidence("rbf-ml@98"), "log10 ratio, cnn against rbf-ml@98"),
    )
    untargeted = _records(run, family("ml"), [*_SWEEPS, "lbfgs"], "untargeted")
    mostly = (untargeted.outcome == "rejected").groupby(untargeted["index"]).mean() > 0.5
    yield (
        "The paper's untargeted attacks mostly end in a rejection",
        share_between(mostly.sum(), len(mostly), 50, 100, "inputs where most do"),
    )
    for goal, inputs in (("targeted", "digits"), ("rubbish", "rubbish")):
        cnn_rmsd, rbf_rmsd = (
            _records(run, m, "lbfgs", goal).groupby("index").rmsd.mean() for m in ("cnn-noise0.2", "rbf-ml-noise0.2@98")
        )
        yield (
            f"L-BFGS must change {inputs} more to fool deep-RBF",
            lower(cnn_rmsd, rbf_rmsd, "RMSD, cnn-noise0.2 against rbf-ml-noise0.2@98"),
        )


def _transfer(run: Run) -> Claims:
    transfers = run.frames["transfers"].query("goal == 'targeted'")

    def fools(source: str, model: str) -> pd.Series:
        """For each input, whether its examples do. One of them is taken, so that the inputs are independent."""
        examples = transfers[transfers.model == source].groupby("index").sample(1, random_state=0)
        return (examples[f"on {model}"] >= 0) & (examples[f"on {model}"] != examples.label)

    crossing = fools("cnn", "rbf-ml@98")
    yield (
        "The CNN's examples seldom fool deep-RBF",
        share_between(crossing.sum(), len(crossing), 0, 50, "one example per input, cnn on rbf-ml@98"),
    )
    stricter = transfers[transfers.model == _BEST]
    kept = int((stricter["on rbf-ml-noise0.2@98"] == stricter.target).sum())
    yield (
        "Examples that fool a network at 95% always fool it at 98%",
        Finding(HOLDS if kept == len(stricter) else FAILS, f"{kept} of {len(stricter)} do"),
    )
    twin = run.frames["seeds"].groupby("index").sample(1, random_state=0)
    fooled = ((twin.answer >= 0) & (twin.answer != twin.label)).sum()
    yield (
        "Two seeds of one recipe have different adversarial examples",
        share_between(fooled, len(twin), 0, 50, "one L-BFGS example per input that fools the twin"),
    )


def _audited(run: Run, model: str, eps: float) -> pd.DataFrame:
    records = _records(run, model, "audit", "untargeted")
    return records[records.eps == eps].set_index("index")


def _resists(run: Run, model: str) -> Finding:
    eps, norm = run.manifest["eps"][-1], run.manifest["norm"]
    fooled = _audited(run, model, eps).outcome == "fooled"
    return share_between(fooled.sum(), len(fooled), 0, 50, f"{model} fooled by the audit at {norm} {eps:g}")


def _lower_risk(run: Run, model: str, other: str, eps: float | None = None) -> Finding:
    """By default at the run's smallest eps."""
    eps, norm = run.manifest["eps"][0] if eps is None else eps, run.manifest["norm"]
    return lower(
        at_risk(_audited(run, model, eps)),
        at_risk(_audited(run, other, eps)),
        f"robust risk % at {norm} {eps:g}, {model} against {other}",
        100,
    )


def _under_audit(run: Run) -> Claims:
    yield "Deep-RBF with rejection is very resistant to adversarial attacks", _resists(run, _BEST)
    yield "At a small budget, deep-RBF is more robust than the CNN", _lower_risk(run, _BEST, "cnn")
    yield ("...and than a CNN with the same noise and a softmax threshold", _lower_risk(run, _BEST, "cnn-noise0.2@95"))


def _second_paper(run: Run) -> Claims:
    def both(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        return _answers(run, "duq-paper", name), _answers(run, "cnn-screened", name)

    confidence, snr = uncertainty.scores(run, "ood_confidence"), uncertainty.scores(run, "snr_log_odds")
    rbf, softmax = both("fashion")
    yield (
        "The RBF network accepts less Fashion-MNIST than softmax",
        lower(rbf.prediction >= 0, softmax.prediction >= 0, "accepted %", 100),
    )
    passing = [
        pd.Series(confidence[m, "fashion"] >= uncertainty.level_for(confidence[m, "test"], 90))
        for m in ("duq-paper", "cnn-screened")
    ]
    yield "...also when both accept 90% of clean digits", lower(passing[0], passing[1], "accepted %", 100)
    rbf, softmax = both("test")
    yield (
        "It pays a small price in raw accuracy",
        lower(1 - softmax.agreement, 1 - rbf.agreement, "error %, softmax against RBF", 100),
    )
    wrong = [(answers.prediction >= 0) & (answers.prediction != answers.label) for answers in (rbf, softmax)]
    yield "After rejection it makes fewer errors", lower(wrong[0], wrong[1], "accepted and wrong %", 100)
    ambiguous = run.manifest["sets"]["ambiguous"]["title"]
    yield (
        "Its confidence separates clean digits from Fashion-MNIST",
        auroc_above(confidence["duq-paper", "test"], confidence["duq-paper", "fashion"], 0.9),
    )
    yield (
        f"Its confidence separates {ambiguous} from Fashion-MNIST",
        auroc_above(confidence["duq-paper", "ambiguous"], confidence["duq-paper", "fashion"], 0.9),
    )
    yield (
        f"Its SNR separates clean digits from {ambiguous}",
        auroc_above(snr["duq-paper", "test"], snr["duq-paper", "ambiguous"], 0.9),
    )
    yield (
        "The softmax network's SNR doesn't",
        opposite(auroc_above(snr["cnn-screened", "test"], snr["cnn-screened", "ambiguous"], 0.9)),
    )
    yield (
        "The gradient penalty preserves distances on two moons",
        lower(
            _distortion(run, "rbf, with penalty"),
            _distortion(run, "rbf, no penalty"),
            "1 - r of each point's distances",
        ),
    )
    yield "The RBF network is immune to adversarial attacks", _resists(run, "duq-paper")
    yield "At a small budget it is more robust than the softmax network", _lower_risk(run, "duq-paper", "cnn")


def _distortion(run: Run, model: str) -> pd.Series:
    moons = run.frames["moons"]
    points = moons[(moons.model == model) & moons.kind.isin(["test", "far"])]
    spaces = (points[columns].to_numpy() for columns in (["x", "y"], ["u0", "v0"], ["u1", "v1"]))
    given, *hidden = (pd.DataFrame(np.linalg.norm(space[:, None] - space, axis=2)) for space in spaces)
    return 1 - sum(given.corrwith(space) for space in hidden) / 2
