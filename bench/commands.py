"""What the commands that load models do. Each returns its exit status."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from rejectbench.attacks.base import ATTACKS, list_settings
from rejectbench.bench import evidence
from rejectbench.bench.data.class_names import ClassNamesSource
from rejectbench.bench.data.dataset import Dataset, compute_inputs_hash
from rejectbench.bench.data.named import TORCHVISION_NAMES
from rejectbench.bench.data.sources import load_data
from rejectbench.bench.harness.choices import choose_models
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.model_identity import compute_weights_hash
from rejectbench.bench.harness.protocol import Options as Options
from rejectbench.bench.harness.runner import Runner
from rejectbench.bench.harness.wiring import check_wiring, sample_for_checks
from rejectbench.bench.harness.workers import Workers, find_devices
from rejectbench.bench.harness.zoo import Zoo
from rejectbench.bench.png_export import check_png_export, export_pngs
from rejectbench.bench.report.stored import check_results_directory, list_altered_files, read_run
from rejectbench.bench.report.text import to_terminal
from rejectbench.bench.run import Session
from rejectbench.bench.user_code import import_file, use_current_files
from rejectbench.errors import BadInput
from rejectbench.models.log_odds import to_log_odds
from rejectbench.models.precision import use_standard_settings
from rejectbench.models.pretrained import check_weights_writable, save_weights
from rejectbench.models.spec import MODELS, ModelSpec
from rejectbench.models.variants import study_specs


@dataclass(frozen=True)
class Setup:
    data: str
    plugins: list[str]
    devices: list[str]
    workers: int | None = None
    cluster: str | None = None
    class_names: ClassNamesSource | None = None
    layout: str | None = None

    def load(self) -> Dataset:
        _import_plugins(self.plugins)
        return load_data(self.data, class_names=self.class_names, layout=self.layout)

    def runner(self) -> Runner:
        return Runner(Workers(find_devices(self.devices), self.workers, self.cluster))


@use_current_files()
@use_standard_settings()
def run(
    models: list[str], options: Options, setup: Setup, out: Path, *, retrain: bool, evidence: bool, dry_run: bool
) -> int:
    check_results_directory(out)
    with setup.runner() as runner:
        data = setup.load()
        origin = {"data": setup.data, "plugins": setup.plugins, "layout": setup.layout, "retrain": retrain}
        whole_benchmark = not models and not options.attacks
        with Zoo(data, runner, "retrained" if retrain else "pretrained or cached", setup.layout, data) as zoo:
            session = Session(choose_models(models, data), data, options, zoo, whole_benchmark, origin)
            if dry_run:
                return _list_jobs(session)
            written = session.write(out, evidence)
    print(written["summary"])
    print(f"\nThe report is {out / 'README.md'}; the tables and records are beside it.")
    for problem in dict.fromkeys(runner.failures or written["errors"]):
        print(f"Error: {problem}", file=sys.stderr)
    return 2 if runner.failures or written["errors"] else 0


def _list_jobs(session: Session) -> int:
    """A job's key depends on the weights, so while any are missing the attacks are listed by name alone."""
    if training := session.zoo.training_jobs(session.specs):
        attacks = [
            f"{series.name} on {choice.name}" for series in session.protocol.series for choice in session.choices
        ]
        jobs = [(label, False) for label in [*(job.label for job in training), *attacks]]
    else:
        jobs = [
            (job.label, bool(session.runner.stored(job.key)))
            for job in (*session.benchmark.attack_jobs, *session.study_jobs)
        ]
    for label, cached in jobs:
        print(f"{'cached' if cached else 'to run'}  {label}")
    print(f"{len(jobs)} jobs, {sum(cached for _, cached in jobs)} cached. Clean scoring and transfer follow them.")
    return 0


def list_names(plugins: list[str]) -> int:
    _import_plugins(plugins)
    points = {name: " ".join(point or "as-is" for point in MODELS[name].benchmarked) for name in MODELS.names()}
    print(to_terminal(pd.DataFrame({"model": list(points), "in_the_default_run": list(points.values())})), end="\n\n")
    attacks = [
        (
            name,
            " ".join(attack.goals),
            " ".join(attack.norms),
            "within eps" if attack.bounded else "nearest success",
            settings,
        )
        for name in ATTACKS.names()
        for attack in [ATTACKS[name]]
        for settings in [",".join(f"{key}={value}" for key, value in list_settings(attack).items())]
    ]
    print(to_terminal(pd.DataFrame(attacks, columns=["attack", "goals", "norms", "finds", "settings"])))
    print(f"\nAlso foolbox:NAME and art:NAME. Data sets: {', '.join(TORCHVISION_NAMES)}.")
    return 0


@use_current_files()
@use_standard_settings()
def train(names: list[str], setup: Setup, retrain: bool, out: Path | None) -> int:
    with setup.runner() as runner:
        data = setup.load()
        specs = [spec for name in names for spec in _find_specs(name.partition("@")[0])]
        if out:
            check_weights_writable(out, specs, data)
        networks = Zoo(data, runner, "retrained" if retrain else "pretrained or cached").networks(specs)
    for spec, network in zip(specs, networks, strict=True):
        x, labels = data.held_out
        is_correct = spec.build_classifier(network).read_batched(x).scores.argmax(dim=1) == labels
        print(f"{spec.name}: {is_correct.float().mean():.2%} right on {len(labels)} held-out training inputs")
    if out:
        save_weights(out, zip(specs, networks, strict=True), data)
    return 0


def _find_specs(pattern: str) -> list[ModelSpec]:
    matching_studies = [spec for spec in study_specs() if pattern in ("studies", spec.name)]
    return matching_studies or [MODELS[name] for name in MODELS.matching(pattern)]


@use_current_files()
@use_standard_settings()
def check(names: list[str], setup: Setup) -> int:
    with setup.runner() as runner:
        data = setup.load()
        with Zoo(data, runner, layout=setup.layout, attacked_data=data) as zoo:
            models, sample = zoo.models(choose_models(names, data)), sample_for_checks(data)
            results = [(model, check_wiring(model, sample, data.test_classes, runner.device)) for model in models]
    problems = 0
    for model, wiring in results:
        working = wiring.inputs - wiring.zero_gradients - wiring.nan_gradients
        lines = {
            "shapes": f"{list(data.shape)} -> {wiring.classes} classes",
            "output": f"{wiring.output}, {wiring.dtype}",
            "clean accuracy": f"{wiring.accuracy:.1%} of {wiring.inputs} inputs, coverage {wiring.coverage:.1%}",
            "gradients": f"usable for {working} of {wiring.inputs} inputs",
            "randomness": "random: gradients will be averaged, and verdicts voted" if wiring.random else "none",
            "batch independence": "not checked" if wiring.random else "no" if wiring.batch_dependent else "yes",
        }
        print(f"{model.name}: {'FAILED' if wiring.problems else 'ok'}")
        print(
            "\n".join(
                [*(f"  {key:20}{text}" for key, text in lines.items()), *(f"  ! {a}" for a in wiring.problems.values())]
            )
        )
        problems += len(wiring.problems)
    return int(problems > 0)


@use_current_files()
@use_standard_settings()
def verify(directory: Path, moved_models: list[str], setup: Setup, png: Path | None) -> int:
    stored = read_run(directory, check_hashes=False)
    manifest, origin = stored.manifest, stored.manifest["origin"]
    if not manifest["evidence"]:
        raise BadInput(f"The run in {directory} kept no adversarial inputs. Run it again with --evidence.")
    if png:
        check_png_export(png, stored)
    if not (source := setup.data or origin["data"]):
        raise BadInput("This run's inputs came from Python. Save them as an .npz and give it as --data.")
    plugins, layout = setup.plugins or origin.get("plugins", []), origin.get("layout")
    data = replace(setup, data=source, plugins=plugins, class_names=origin.get("class_names"), layout=layout).load()
    indices = data.sample_indices(manifest["sets"]["test"]["inputs"], manifest["data"]["sampling"]).sort().values
    if compute_inputs_hash(data.test.rows(indices)) != manifest["sets"]["test"]["hash"]:
        raise BadInput(f"The test inputs of '{source}' aren't those that the run used.")
    sources = {name: manifest["models"][name]["source"] for name in stored.records.model.unique()}
    for choice in choose_models(moved_models, data) if moved_models else ():
        sources[choice.name if len(sources) > 1 else next(iter(sources))] = choice.text
    if unknown_names := sources.keys() - manifest["models"].keys():
        raise BadInput(f"The run has no model named {min(unknown_names)}.")
    if not all(sources.values()):
        raise BadInput("This run's model came from Python. Give a factory for it, as --models file.py:build.")
    # The thresholds are the run's own: calibrating again could give others.
    calibrations = {name: manifest["models"][name]["calibration"] for name in sources}
    choices = [c._replace(point="") if calibrations[c.name] else c for c in choose_models(sources, data)]
    with (
        setup.runner() as runner,
        Zoo(data, runner, "cached" if origin.get("retrain") else "pretrained or cached", layout) as zoo,
    ):
        models = [_restore_thresholds(model, calibrations[model.name]) for model in zoo.models(choices)]
        changed = [
            m.name for m in models if compute_weights_hash(m.classifier) != manifest["models"][m.name]["weights"]
        ]
        counts = evidence.verify(directory, stored, models, data, runner.device)
        images = png and export_pngs(png, directory, stored, models, data, runner.device)
    if altered := list_altered_files(directory, stored):
        print(f"These files aren't those that the run wrote: {', '.join(altered)}")
    if changed:
        print(f"These models' weights changed, and aren't those that the run used: {', '.join(changed)}")
    if counts.unconfirmed.any():
        print(to_terminal(counts[counts.unconfirmed > 0]))
    print(f"{counts.claimed.sum() - counts.unconfirmed.sum()} of {counts.claimed.sum()} recorded successes confirmed.")
    if isinstance(images, pd.DataFrame):
        holding_count = (images.holds_after_rounding == "yes").sum()
        print(f"{holding_count} of {len(images)} PNG files in {png} are still adversarial at 8 bits.")
    return int(bool(changed or altered) or counts.unconfirmed.any())


def _restore_thresholds(model: Model, calibration: dict[str, Any] | None) -> Model:
    if calibration is None:
        return model
    classifier = model.classifier
    if calibration["log_odds"]:
        classifier = to_log_odds(classifier, model.references).classifier
    conditions = list(classifier.conditions)
    for index, threshold in enumerate(calibration["thresholds"][: len(conditions)]):
        conditions[index] = replace(conditions[index], threshold=-torch.inf if threshold is None else threshold)
    return model.replace_rule(model.name, classifier.replace(conditions=conditions))


def _import_plugins(files: list[str]) -> None:
    MODELS.names(), ATTACKS.names()  # ours first, so that a clash is blamed on the plug-in
    for file in files:
        import_file(file)
