"""A whole run: which jobs there are, and how their results become records."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from rejectbench.attacks.goal import MAX_TARGETS, NO_LABEL
from rejectbench.attacks.identity import compute_attack_key
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.bench.harness import scoring
from rejectbench.bench.harness.attacking import AttackTask, Shard, create_shard, rubbish_images
from rejectbench.bench.harness.frames import unpack
from rejectbench.bench.harness.judge import FOOLED
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.protocol import Protocol, Series
from rejectbench.bench.harness.runner import Runner
from rejectbench.bench.harness.workers import Job, Site
from rejectbench.hashing import TransientKey, compute_hash
from rejectbench.models.classifier import INVALID

EXAMPLE_KEY = ["model", "attack", "goal", "index", "target", "eps"]
_PIXELS_PER_JOB = {"cpu": 2**20, "cuda": 2**25}  # over all of its rows
_WORTH_COMPILING_SECONDS = 20_000  # of one CPU core, for one model on one GPU


class Attacked(NamedTuple):
    """An attack job's records. Its points stay in the cache until something needs them."""

    job: Job
    records: pd.DataFrame
    controls: pd.DataFrame


class Benchmark:
    def __init__(self, models: list[Model], data: Dataset, protocol: Protocol, runner: Runner) -> None:
        self.models, self.data, self.protocol, self.runner = models, data, protocol, runner

    @cached_property
    def attack_jobs(self) -> dict[Job, tuple[str, AttackTask]]:
        """Each job, with its attack's name and its task."""
        jobs, seed = {}, self.protocol.options.seed
        work = sum(series.attack.cost * series.inputs for series in self.protocol.series)
        for series in self.protocol.series:
            attack_key = compute_hash(
                self.runner.environment, compute_attack_key(series.name, series.attack), series.norm, seed
            )
            for shard, budgets in self._shards(series):
                shard_key = compute_hash(attack_key, shard, budgets)
                gradients = series.attack.cost * len(shard.x) * max(map(len, budgets.values()))
                for model in self.models:
                    compiled = work * model.seconds_per_gradient > _WORTH_COMPILING_SECONDS
                    task = AttackTask(model, series.attack, shard, budgets, series.norm, seed, compiled)
                    kind, first = "rubbish" if "rubbish" in budgets else "inputs", shard.offset
                    label = f"{series.name} on {model.name}, {kind} {first}-{first + len(shard.x) - 1}"
                    seconds = gradients * model.seconds_per_gradient
                    jobs[Job(label, compute_hash(shard_key, model.key), seconds, task.detached)] = (series.name, task)
        return jobs

    def _shards(self, series: Series) -> Iterator[tuple[Shard, dict[str, tuple[float, ...]]]]:
        """Their size depends on the data and the kind of device, never on the number of workers."""
        pixels = _PIXELS_PER_JOB[self.runner.device.type] // math.prod(self.data.shape)
        size = max(1, pixels // (MAX_TARGETS + 1 if "targeted" in series.budgets else 4))
        on_test = {goal: eps for goal, eps in series.budgets.items() if goal != "rubbish"}
        for start, stop in _spans(series.inputs if on_test else 0, size):
            indices = self.data.sample_indices(stop)[start:]
            rows = slice(start, stop) if self.data.sampling == "first" else indices  # a slice copies nothing
            yield Shard(*self.data.test.rows(rows), indices, start), on_test
        for start, stop in _spans(series.rubbish_inputs if "rubbish" in series.budgets else 0, size):
            x = rubbish_images(self.data.shape, start, stop)
            yield create_shard(x, torch.full((len(x),), NO_LABEL), start), {"rubbish": series.budgets["rubbish"]}

    def attack(self) -> list[Attacked]:
        done = {}
        for job, result in self.runner.results("Attacking", list(self.attack_jobs)):
            attack, task = self.attack_jobs[job]
            result = task.failed(result["error"]) if "error" in result else result
            records = unpack(result["records"]).assign(model=task.model.name, attack=attack)
            done[job] = Attacked(job, records, unpack(result["controls"]).assign(model=task.model.name, audit=attack))
        return [done[job] for job in self.attack_jobs]

    def points(self, attacked: Attacked) -> Tensor:
        """The job's successful points. If the cache has lost them, it is run again here: the workers may be busy."""
        job = attacked.job
        return (self.runner.stored(job.key) or job.prepare()(Site(self.runner.device)))["points"]

    def transfer(self, attacked: list[Attacked]) -> pd.DataFrame:
        """One row for each adversarial example, with every model's answer to it in a column `on MODEL`.

        The answers are cached by model, so a new model costs its own row and column of each matrix.
        """
        examples = {one.job: (one, rows) for one in attacked if len(rows := _transferable(one.records))}
        answers, jobs = {}, {}
        for source, (one, rows) in examples.items():
            key, used = compute_hash("transfer", source.key), torch.tensor(sorted(set(rows.point)))
            answers[source] = self.runner.stored(key) or {}
            if missing := [model for model in self.models if model.key not in answers[source]]:
                seconds = len(used) * sum(model.seconds_per_gradient for model in missing) / 4
                jobs[
                    Job(f"transfer of {source.label}", key, seconds, partial(self._transfer_work, missing, one, used))
                ] = source
        for job, result in self.runner.compute("Transferring", list(jobs)):
            if "error" not in result:
                answers[jobs[job]] = answers[jobs[job]] | result
                lasting = {key: value for key, value in answers[jobs[job]].items() if not isinstance(key, TransientKey)}
                self.runner.store(job.key, lasting)
        frames = []
        for source, (_, rows) in examples.items():
            position = rows.point.rank(method="dense").to_numpy(int) - 1
            known = answers[source]
            columns = {
                f"on {m.name}": known[m.key].numpy()[position] if m.key in known else INVALID for m in self.models
            }
            frames.append(pd.concat([rows[[*EXAMPLE_KEY, "label"]], pd.DataFrame(columns, index=rows.index)], axis=1))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=[*EXAMPLE_KEY, "label"])

    def _transfer_work(self, models: list[Model], attacked: Attacked, used: Tensor) -> Callable[[Site], dict]:
        return partial(scoring.transfer, models, self.points(attacked)[used])

    def score(self, models: list[Model], sets: dict[str, Split]) -> pd.DataFrame:
        """One row for each model and clean input."""
        networks: dict[str, list[Model]] = {}
        for model in models:
            networks.setdefault(model.network_key, []).append(model)
        jobs = {}
        for name, inputs in sets.items():
            inputs = Split(inputs.x.clone(), inputs.labels.clone())  # a slice would carry its whole storage to workers
            set_key = compute_hash(self.runner.environment, inputs)
            for group in networks.values():
                key, seconds = (
                    compute_hash(set_key, [model.key for model in group]),
                    len(inputs.x) * group[0].seconds_per_gradient / 2,
                )
                jobs[
                    Job(f"{name} set on {group[0].name}", key, seconds, partial(partial, scoring.score, group, inputs))
                ] = name, group
        frames = [
            unpack(result[model.key]).assign(model=model.name, set=jobs[job][0])
            for job, result in self.runner.results("Scoring", list(jobs))
            for model in jobs[job][1]
            if "error" not in result
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _spans(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Near-equal parts of range(count), none longer than `most`."""
    parts = -(-count // most)
    return ((count * part // parts, count * (part + 1) // parts) for part in range(parts))


def _transferable(records: pd.DataFrame) -> pd.DataFrame:
    """The adversarial examples that an attack made from test inputs: its targeted ones, if it has that goal."""
    goal = "targeted" if (records.goal == "targeted").any() else "untargeted"
    return records[(records.goal == goal) & (records.outcome == FOOLED) & (records.point >= 0)]
