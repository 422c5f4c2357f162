"""One run from start to finish: train, set thresholds, check, attack, judge, and store."""

__lazy_modules__ = ["rejectbench.bench.report.pages"]  # matplotlib is slow to import

import dataclasses
import platform
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import rejectbench
from rejectbench.attacks.audit import Audit
from rejectbench.attacks.goal import NO_LABEL
from rejectbench.attacks.identity import identify_attack
from rejectbench.attacks.sweeps import PaperAttack
from rejectbench.bench.data.ambiguous import load_ambiguous
from rejectbench.bench.data.dataset import Dataset, Split, compute_inputs_hash
from rejectbench.bench.data.named import named_dataset
from rejectbench.bench.evidence import evidence_file, evidence_name
from rejectbench.bench.harness.attacking import rubbish_images
from rejectbench.bench.harness.benchmark import EXAMPLE_KEY, Attacked, Benchmark
from rejectbench.bench.harness.choices import Choice
from rejectbench.bench.harness.frames import unpack
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.model_identity import compute_weights_hash
from rejectbench.bench.harness.proofs import check_proofs
from rejectbench.bench.harness.protocol import Options, Protocol, Series
from rejectbench.bench.harness.wiring import check_wiring, sample_for_checks
from rejectbench.bench.harness.workers import Job
from rejectbench.bench.harness.zoo import Zoo
from rejectbench.bench.report.encoding import ANSWER_COLUMNS, RECORD_COLUMNS, encode_frames
from rejectbench.bench.report.pages import render
from rejectbench.bench.report.stored import RESULTS_FORMAT, Run, parse_run, write_run
from rejectbench.bench.studies.catalogue import study_jobs, study_specs
from rejectbench.hashing import compute_hash
from rejectbench.models.spec import MODELS, ModelSpec

_WHOLE_NUMBERS = dict.fromkeys(("target", "prediction", "clean_prediction", "proved"), "Int64")


class Session:
    """whole_benchmark: also run the papers' studies, and score every registered model.

    origin: the options that `verify` needs to load the data and the models again.
    """

    def __init__(
        self,
        choices: list[Choice],
        data: Dataset,
        options: Options,
        zoo: Zoo,
        whole_benchmark: bool = False,
        origin: dict[str, Any] | None = None,
    ) -> None:
        self.choices, self.data, self.options, self.origin = choices, data, options, origin or {}
        self.protocol, self.zoo, self.runner = Protocol(options, data), zoo, zoo.runner
        self.with_studies = whole_benchmark and data.builtin_name == "mnist"
        chosen = {choice.network_name for choice in choices}
        unattacked = [name for name in MODELS.names() if name not in chosen] if whole_benchmark else []
        self.scored_choices = choices + [Choice(name, MODELS[name]) for name in unattacked]
        self._test_indices = data.sample_indices(self.protocol.clean_inputs).sort().values
        self._sets = self._clean_sets()

    @property
    def specs(self) -> list[ModelSpec]:
        chosen = [choice.source for choice in self.scored_choices if isinstance(choice.source, ModelSpec)]
        return chosen + (study_specs() if self.with_studies else [])

    @cached_property
    def models(self) -> list[Model]:
        """The attacked ones come first."""
        self.zoo.networks(self.specs)
        return self.zoo.models(self.scored_choices)

    @cached_property
    def benchmark(self) -> Benchmark:
        return Benchmark(self.models[: len(self.choices)], self.data, self.protocol, self.runner)

    @cached_property
    def study_jobs(self) -> dict[Job, str]:
        return (
            study_jobs(self.zoo, self.protocol, {name: split for name, (_, split) in self._sets.items()})
            if self.with_studies
            else {}
        )

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Building it checks every model's wiring. It has no dates or timings, so equal runs have equal files."""
        protocol = self.protocol
        return {
            "tool": "rejectbench",
            "format": RESULTS_FORMAT,
            "versions": {
                "rejectbench": rejectbench.__version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            "device": self.runner.device.type,
            "size": self.options.size,
            "seed": self.options.seed,
            "norm": protocol.norm,
            "eps": list(protocol.eps),
            "count_transfers": self.options.count_transfers,
            "data": {"name": self.data.name, "shape": list(self.data.shape), "sampling": self.data.sampling},
            "origin": self.origin | {"class_names": self.data.class_names},
            "sets": {
                name: {"title": title, "inputs": len(split.x), "hash": compute_inputs_hash(split)}
                for name, (title, split) in self._sets.items()
            },
            "attacks": {series.name: _describe_attack(series) for series in protocol.series},
            "models": {
                model.name: self._describe_model(model, choice)
                for model, choice in zip(self.models, self.scored_choices, strict=True)
            },
        }

    @cached_property
    def attacked(self) -> list[Attacked]:
        return self.benchmark.attack()

    def stored_tables(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Do the work. Gives the manifest and the files of per-example tables."""
        manifest, benchmark = self.manifest, self.benchmark
        records, controls = (_tidy([getattr(one, part) for one in self.attacked]) for part in ("records", "controls"))
        answers = benchmark.score(self.models, {name: split for name, (_, split) in self._sets.items()})
        answers = answers.reindex(columns=ANSWER_COLUMNS)
        is_test = answers.set == "test"
        answers.loc[is_test, "index"] = self._test_indices.numpy()[answers["index"][is_test].to_numpy(int)]
        frames = {
            "records": records[RECORD_COLUMNS],
            "controls": controls.reindex(columns=["audit", *RECORD_COLUMNS[:9]]),
            "transfers": benchmark.transfer(self.attacked).astype({"target": "Int64"}).sort_values(EXAMPLE_KEY),
            "answers": answers,
        }
        check_proofs(records, frames["transfers"])
        studied = dict(self.runner.results("Studies", list(self.study_jobs)))
        if not any("error" in result for result in studied.values()):
            for name in dict.fromkeys(self.study_jobs.values()):
                frames[name] = pd.concat(
                    [unpack(studied[job]["table"]) for job, table in self.study_jobs.items() if table == name]
                )
        return manifest | {"frames": sorted(frames), "failed_jobs": sorted(self.runner.failures)}, encode_frames(frames)

    def run(self) -> Run:
        """As it would be read back from its directory, so that tables never depend on whether it was."""
        manifest, files = self.stored_tables()
        return parse_run(manifest, files.__getitem__)

    def write(self, directory: Path, with_evidence: bool) -> dict[str, Any]:
        """Run, and write the results. Gives the manifest, the files and the summary for the terminal."""
        keys = (
            [job.key for job in (*self.benchmark.attack_jobs, *self.study_jobs)],
            [model.key for model in self.models],
        )
        key = compute_hash("report", self.manifest, keys, _compute_report_code_hash())
        written = self.runner.stored(key)
        if written is None:
            manifest, files = self.stored_tables()
            report = render(parse_run(manifest, files.__getitem__))
            tensors = {
                name: torch.frombuffer(bytearray(content), dtype=torch.uint8)
                for name, content in (files | report.files).items()
            }
            written = {"manifest": manifest, "files": tensors, "summary": report.summary, "errors": report.errors}
            if not self.runner.failures:
                self.runner.store(key, written)
        contents: dict[str, Callable[[], bytes]] = {
            name: content.numpy().tobytes for name, content in written["files"].items()
        }
        for one in self.attacked if with_evidence else ():
            if (one.records.point >= 0).any():
                contents[evidence_name(one.records)] = partial(self._evidence, one)
        write_run(directory, written["manifest"] | {"evidence": with_evidence}, contents)
        return written

    def _evidence(self, attacked: Attacked) -> bytes:
        return evidence_file(attacked.records, self.benchmark.points(attacked))

    def _clean_sets(self) -> dict[str, tuple[str, Split]]:
        """Each with its title. Out-of-distribution and ambiguous inputs are scored unless attacks were named."""
        rows = slice(len(self._test_indices)) if self.data.sampling == "first" else self._test_indices
        sets = {"test": ("test", self.data.test.rows(rows))}
        if self.options.attacks:
            return sets
        count = min(self.protocol.size.foreign, self.options.samples or self.protocol.size.foreign)
        noise = rubbish_images(self.data.shape, 0, min(count, 1000, self.protocol.clean_inputs))
        ood_sets = {"noise": ("Gaussian noise", noise)}
        if self.data.builtin_name in ("mnist", "kmnist"):
            ood_sets["fashion"] = "Fashion-MNIST", named_dataset("fashion-mnist").test.x[:count]
        sets |= {name: (title, Split(x, torch.full((len(x),), NO_LABEL))) for name, (title, x) in ood_sets.items()}
        if self.data.builtin_name == "mnist":
            title, ambiguous = load_ambiguous(self.options.ambiguous)
            sets["ambiguous"] = title, ambiguous.rows(slice(count))
        return sets

    def _describe_model(self, model: Model, choice: Choice) -> dict[str, Any]:
        sample, classes = sample_for_checks(self.data), self.data.test_classes
        key = compute_hash("wiring", self.runner.environment, model.key, sample, classes)
        if not (wiring := self.runner.stored(key)):
            wiring = dataclasses.asdict(check_wiring(model, sample, classes, self.runner.device))
            self.runner.store(key, wiring)
        for hint in wiring["problems"].values():
            self.runner.warn(f"{model.name}: {hint}")
        thresholds = [_format_threshold(condition.threshold) for condition in model.classifier.conditions]
        calibration = model.calibration
        return {
            "source": choice.text,
            "network": choice.network_name,
            "weights": compute_weights_hash(model.classifier),
            "operations": model.operations_hash,
            "threshold": thresholds[0],
            "calibration": calibration
            and {"thresholds": thresholds, "log_odds": calibration.uses_log_odds, "ties": calibration.tie_message},
            "can_reject": bool(model.classifier.active_conditions),
            "dtype": wiring["dtype"],
            "wiring": wiring,
        }


def _describe_attack(series: Series) -> dict[str, Any]:
    attack = series.attack
    kind = "paper" if isinstance(attack, PaperAttack) else "fixed budget" if attack.bounded else "minimum distance"
    return identify_attack(series.name, attack)._asdict() | {
        "kind": kind,
        "is_audit": isinstance(attack, Audit),
        "norm": series.norm,
        "eps": {goal: [eps for eps in values if eps < torch.inf] for goal, values in series.budgets.items()},
        "inputs": series.inputs,
        "rubbish_inputs": series.rubbish_inputs,
    }


def _format_threshold(threshold: float | tuple[float, ...]) -> float | list[float] | None:
    return list(threshold) if isinstance(threshold, tuple) else None if threshold == -torch.inf else threshold


def _compute_report_code_hash() -> str:
    """An edit to this package only renders the report again, from the cached jobs."""
    paths = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".csv"))
    return compute_hash([path.read_text(encoding="utf-8") for path in paths])


def _tidy(frames: list[pd.DataFrame]) -> pd.DataFrame:
    whole = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    whole = whole.reindex(columns=list(dict.fromkeys([*RECORD_COLUMNS, *whole])))
    return whole.astype(_WHOLE_NUMBERS).sort_values(["model", "attack", "goal", "eps", "index", "target"])
