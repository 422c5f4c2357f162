"""Which studies the whole benchmark runs, as jobs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.identity import compute_attack_key
from rejectbench.bench.data.dataset import Split
from rejectbench.bench.data.named import named_dataset
from rejectbench.bench.harness.choices import Choice
from rejectbench.bench.harness.frames import pack
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.protocol import Protocol
from rejectbench.bench.harness.workers import Job, Site
from rejectbench.bench.harness.zoo import Zoo
from rejectbench.bench.studies import attacked, images, toys, variants
from rejectbench.hashing import compute_hash
from rejectbench.models import variants as specs
from rejectbench.models.spec import MODELS, ModelSpec

SWEPT_NETWORKS = ("cnn-noise0.2", "rbf-ml-noise0.2")
SWEPT_COVERAGES = (100, 99, 97, 93, 85, 70)
SWEPT_EPS = 0.1


def study_specs() -> list[ModelSpec]:
    return [*specs.study_specs(), *(MODELS[name] for name in MODELS.names())]


def study_jobs(zoo: Zoo, protocol: Protocol, sets: dict[str, Split]) -> dict[Job, str]:
    """Each job, with the name of the table that it adds rows to."""
    code = zoo.runner.environment, [compute_attack_key(name, ATTACKS[name]) for name in ("audit", "lbfgs")]
    jobs: dict[Job, str] = {}

    def add(table: str, seconds: float, study: Callable[..., pd.DataFrame], *arguments: Any) -> None:
        identity = [(part.key, part.name) if isinstance(part, Model) else _inputs_key(part) for part in arguments]
        label = " on ".join([f"study {table}", *(part.name for part in arguments[:1] if isinstance(part, Model))])
        jobs[Job(label, compute_hash(code, table, identity), seconds, partial(partial, _packed, study, arguments))] = (
            table
        )

    def model(spec: ModelSpec, point: str = "") -> Model:
        return zoo.models([Choice(f"{spec.name}@{point}" if point else spec.name, spec, point)])[0]

    def first(count: int) -> Split:
        return Split(*(part.clone() for part in zoo.data.test.rows(slice(count))))

    size, test, rbf_ml = protocol.size, zoo.data.test, MODELS["rbf-ml"]
    for spec in [*specs.distance_forms().values(), *map(specs.with_margin, specs.MARGINS), specs.FIXED_CODES]:
        add("mistakes", 0.5, variants.mistakes, model(spec), test)
    for margin in (200, 550, 1500):
        add("lambda_eval", 0.5, variants.accuracy_by_lambda_eval, model(specs.with_margin(margin)), margin, test)
    add("features", size.tsne / 150, variants.feature_map, model(rbf_ml), first(size.tsne))
    add("outputs", 0.5, variants.output_histograms, model(specs.NO_BIAS), test)
    fashion = named_dataset("fashion-mnist").test.x[: size.foreign].clone()
    for spec in (rbf_ml, specs.WITH_NEGATIVES):
        add("rules", 2, variants.rejection_rules, model(spec), zoo.data.held_out, test, fashion)
    for name in ("test", "ambiguous", "fashion"):
        add("samples", 0.1, images.samples, name, sets[name].x[:12].clone())
    add("surfaces", 3, toys.decision_surfaces)
    for name in toys.MOON_MODELS:
        add("moons", 4, toys.two_moons, name)
    twins, few = ((model(rbf_ml, "98"), model(specs.SECOND_SEED, "98")), first(protocol.count(size.paper, most=100)))
    add("seeds", len(few.x) / 5, attacked.seed_transfer, *twins, few)
    for drawn in (model(MODELS["rbf-ml-noise0.2"], "98"), model(MODELS["cnn-noise0.2"])):
        add("images", 3, attacked.adversarial_images, drawn, first(100))
    some = first(protocol.count(size.fixed_budget, most=1000))
    for name in SWEPT_NETWORKS:
        for coverage in SWEPT_COVERAGES:
            add(
                "thresholds",
                len(some.x) / 50,
                attacked.audit_at_threshold,
                model(MODELS[name], f"cov{coverage}"),
                some,
                SWEPT_EPS,
            )
    return jobs


def _inputs_key(argument: object) -> object:
    """Studies run on MNIST alone, so a count names a split."""
    return len(argument.x) if isinstance(argument, Split) else argument


def _packed(study: Callable[..., pd.DataFrame], arguments: tuple, site: Site) -> dict:
    return {"table": pack(study(*arguments, site))}
