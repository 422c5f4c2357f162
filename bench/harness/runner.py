"""Getting jobs done: from the cache where possible, else by the workers, with a progress bar."""

import time
import warnings
from collections.abc import Iterator

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

import rejectbench
from rejectbench.bench.harness.workers import Job, Result, Workers
from rejectbench.errors import one_line
from rejectbench.hashing import TransientKey
from rejectbench.storage import Cache

# Increase it when a change to validation, certification, scoring or a study should invalidate cached results.
HARNESS_VERSION = 2


class Runner:
    """use_cache: False neither reads nor writes finished jobs. warn: use Python's warnings, not the console."""

    def __init__(self, workers: Workers, use_cache: bool = True, warn: bool = False) -> None:
        self.workers, self.device = workers, workers.devices[0]
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False)
        self.failures: list[str] = []
        self._cache = Cache("jobs") if use_cache else None
        self._warn, self._has_cache_error = warn, False
        # Part of every job's key.
        self.environment = HARNESS_VERSION, rejectbench.__version__, str(torch.__version__), self.device.type
        self._unsaved: dict[str, dict] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.workers.close(at_once=kind is not None)

    def warn(self, message: str) -> None:
        if self._warn:
            warnings.warn(message, stacklevel=2)
        else:
            self.console.print(f"Warning: {message}")

    def stored(self, key: str) -> dict | None:
        return self._unsaved.get(key) or (self._cache.get(key) if self._cache else None)

    def store(self, key: str, result: dict) -> None:
        """A result that isn't written stays in memory, so that the run still ends with its tables."""
        if self._cache and not isinstance(key, TransientKey):
            if (error := self._cache.put(key, result)) is None:
                return
            self.report_cache_error(error)
        self._unsaved[key] = result

    def report_cache_error(self, error: OSError | None) -> None:
        if error is not None and not self._has_cache_error:
            self._has_cache_error = True
            self.warn(f"Can't write to the cache, so this run won't resume. {one_line(error)}")

    def results(self, title: str, jobs: list[Job]) -> Iterator[tuple[Job, Result]]:
        """Every job with its result, in no set order. A failure isn't cached, so the next run tries it again."""
        missing: dict[str, list[Job]] = {}
        for job in jobs:
            if result := self.stored(job.key):
                yield job, result
            else:
                missing.setdefault(job.key, []).append(job)
        for first, result in self.compute(title, [same[0] for same in missing.values()]):
            if "error" not in result:
                self.store(first.key, result)
            yield from ((job, result) for job in missing[first.key])

    def compute(self, title: str, jobs: list[Job]) -> Iterator[tuple[Job, Result]]:
        """Like `results`, without the cache."""
        with _Bar(title, sum(job.seconds for job in jobs), self.console) as bar:
            for job, result in self.workers.run(jobs, lambda job, share: bar.show(share * job.seconds)):
                bar.finish(job.seconds)
                if "error" in result:
                    self.failures.append(f"{job.label}: {result['error']}")
                yield job, result


class _Bar(Progress):
    """Progress with the time left. A log can't redraw a bar, so there it is a line now and then."""

    def __init__(self, title: str, total: float, console: Console) -> None:
        columns = (
            TextColumn(title),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        hidden = not total or not (console.is_terminal or console.is_jupyter)
        super().__init__(*columns, console=console, speed_estimate_period=600, redirect_stdout=False, disable=hidden)
        self._task, self._done, self._logged = self.add_task(title, total=total), 0.0, time.monotonic()

    def show(self, under_way: float) -> None:
        self.update(self._task, completed=self._done + under_way)
        if self.disable and time.monotonic() - self._logged > 20:
            self._logged, task = time.monotonic(), self.tasks[0]
            self.console.print(f"{task.description}: {task.percentage:.0f}%, about {task.time_remaining or 0} s left")

    def finish(self, amount: float) -> None:
        self._done += amount
        self.show(0)
