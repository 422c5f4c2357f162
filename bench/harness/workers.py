"""Running jobs: in this process, in one worker for each device or core, or on a Dask cluster."""

import functools
import os
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from rejectbench.bench.user_code import user_modules
from rejectbench.errors import BadInput, one_line
from rejectbench.models.precision import use_standard_settings

_WORTH_WORKERS_SECONDS = 30  # less work than this doesn't repay starting them
_MOST_CPU_WORKERS = 16  # each holds its own copy of torch


class Site(NamedTuple):
    """Where a job runs. `progress` takes the share of the job that is done."""

    device: torch.device
    progress: Callable[[float], None] = lambda share: None


@dataclass(frozen=True, eq=False)
class Job:
    """prepare: gives the work, as a function of the `Site`. It is called late, so that memory stays flat.

    seconds: a guess for one CPU core.
    """

    label: str
    key: str
    seconds: float
    prepare: Callable[[], Callable[[Site], dict]]


Result = dict  # what the work returned, or {"error": one line}


def find_devices(names: Iterable[str]) -> list[torch.device]:
    """No name, or "all", means every GPU, or else the CPU."""
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    devices: list[torch.device] = []
    for name in list(names) or ["all"]:
        if name in ("all", "auto"):
            devices += gpus or [torch.device("cpu")]
        elif name in ("cpu", "cpu:0"):
            devices.append(torch.device("cpu"))
        elif matches := [gpu for gpu in gpus if name in ("cuda", str(gpu))]:
            devices.append(matches[0])
        else:
            raise BadInput(f"There is no device '{name}' here. Available: {', '.join(['cpu', *map(str, gpus)])}.")
    return list(dict.fromkeys(devices))


class Workers:
    """count: None starts one worker for each GPU or core, once there is enough work to repay that."""

    def __init__(self, devices: list[torch.device], count: int | None = None, cluster: str | None = None) -> None:
        if count is not None and count < 1:
            raise BadInput(f"--workers must be 1 or more, not {count}.")
        self.devices, self._count = devices, count
        self._client = _connect(cluster) if cluster else None
        self._pools: list[ProcessPoolExecutor] = []

    def run(self, jobs: list[Job], progress: Callable[[Job, float], None]) -> Iterator[tuple[Job, Result]]:
        """Each job with its result, as they finish. The longest start first."""
        queue = deque(sorted(jobs, key=lambda job: -job.seconds))
        stay_here: list[Job] = []
        if queue and self._client:
            yield from self._on_cluster(queue, stay_here)
        elif queue and self._start_pools(jobs):
            yield from self._on_pools(queue, stay_here)
        for job in [*queue, *stay_here]:
            site = Site(self.devices[0], functools.partial(progress, job))
            yield job, _attempt(lambda: job.prepare()(site))  # noqa: B023

    def close(self, at_once: bool) -> None:
        """at_once: kill the workers, which may be in the middle of a job."""
        for pool in self._pools:
            pool.shutdown(kill_workers=at_once)
        if self._client:
            self._client.close()

    def _start_pools(self, jobs: list[Job]) -> bool:
        if not self._pools:
            count = self._count
            if count is None and sum(job.seconds for job in jobs) > _WORTH_WORKERS_SECONDS and len(jobs) > 1:
                cores = min(torch.get_num_threads(), joblib.cpu_count(), _MOST_CPU_WORKERS, len(jobs))
                count = cores if self.devices == [torch.device("cpu")] else len(self.devices)
            self._threads = max(1, min(torch.get_num_threads(), joblib.cpu_count()) // (count or 1))
            self._pools = [self._new_pool() for _ in range(count)] if count and count > 1 else []
        return bool(self._pools)

    def _new_pool(self) -> ProcessPoolExecutor:
        """A pool of one, so that it keeps its device, and its death takes no other job with it."""
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self._threads))
        return ProcessPoolExecutor(1, initializer=_follow_parent, initargs=(os.getpid(),), env=threads)

    def _on_pools(self, queue: deque[Job], stay_here: list[Job]) -> Iterator[tuple[Job, Result]]:
        running: dict[Future, tuple[int, Job]] = {}
        free, retried = list(range(len(self._pools))), set()
        while queue or running:
            while queue and free:
                job = queue.popleft()
                if parcel := _parcel(job, stay_here):
                    slot = free.pop(0)
                    running[self._submit(slot, parcel)] = slot, job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, job = running.pop(future)
                free.append(slot)
                if future.exception() is None:
                    yield from _received(job, future.result(), stay_here)
                elif job in retried:
                    yield job, {"error": _describe_worker_exit(future.exception())}
                else:
                    retried.add(job)
                    queue.appendleft(job)

    def _submit(self, slot: int, parcel: bytes) -> Future:
        device = str(self.devices[slot % len(self.devices)])
        try:
            return self._pools[slot].submit(_work, parcel, device, self._threads)
        except BrokenExecutor:
            self._pools[slot] = self._new_pool()
            return self._pools[slot].submit(_work, parcel, device, self._threads)

    def _on_cluster(self, queue: deque[Job], stay_here: list[Job]) -> Iterator[tuple[Job, Result]]:
        jobs = dict(enumerate(queue))
        queue.clear()
        parcels = ((number, _parcel(job, stay_here)) for number, job in list(jobs.items()))
        calls = (joblib.delayed(_work_on_cluster)(number, parcel) for number, parcel in parcels if parcel)
        try:
            with joblib.parallel_config(backend="dask", client=self._client, wait_for_workers_timeout=600):
                for number, result in joblib.Parallel(-1, return_as="generator_unordered", batch_size=1)(calls):
                    yield from _received(jobs.pop(number), result, stay_here)
        except Exception as error:  # Dask has already retried on other workers
            yield from ((job, {"error": one_line(error)}) for job in jobs.values() if job not in stay_here)


def _describe_worker_exit(error: BaseException | None) -> str:
    match = re.search(r"(SIG[A-Z]+|EXIT)\((-?\d+)\)", str(error))
    if match is None:
        return "the worker died twice on this job"
    cause = f"with status {match[2]}" if match[1] == "EXIT" else f"of {match[1]}"
    hint = (
        "; it may have run out of memory" if match[1] == "SIGKILL" else "; look for a crash in the model or the attack"
    )
    return f"the worker died twice on this job, {cause}{hint}"


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise BadInput('--cluster needs Dask. In the checkout, run: pip install ".[cluster]"') from error
    try:
        return Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise BadInput(f"Can't reach a Dask scheduler at {address}: {one_line(error)}") from error


def _parcel(job: Job, stay_here: list[Job]) -> bytes | None:
    """The job with the user's code in it, so that a worker needs none of the user's files."""
    modules = [module for module in user_modules() if sys.modules.get(module.__name__) is module]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job.prepare())
    except Exception:  # users' models can hold anything
        stay_here.append(job)
        return None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _received(job: Job, result: Result | None, stay_here: list[Job]) -> Iterator[tuple[Job, Result]]:
    if result is None:
        stay_here.append(job)
    else:
        yield job, result


def _attempt(work: Callable[[], dict]) -> Result:
    try:
        with use_standard_settings():
            return work()
    except (Exception, SystemExit) as error:
        return {"error": one_line(error)}


def _work(parcel: bytes, device: str, threads: int) -> Result | None:
    """None if the job needs something that this worker lacks."""
    torch.set_num_threads(threads)
    try:
        work = cloudpickle.loads(parcel)
    except Exception:
        return None
    result = _attempt(lambda: work(Site(torch.device(device))))
    return None if result.get("error", "").startswith(("ModuleNotFoundError", "FileNotFoundError")) else result


_ONE_JOB_AT_A_TIME = threading.Lock()  # torch's random state belongs to the process, and Dask runs threads


def _work_on_cluster(number: int, parcel: bytes) -> tuple[int, Result | None]:
    from distributed import get_worker

    with _ONE_JOB_AT_A_TIME:
        return number, _work(parcel, str(find_devices([])[0]), get_worker().state.nthreads)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and don't outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # A worker keeps its prepared models, which loky would take for a leak and restart it.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
