"""A classifier as the harness holds it: named, identified by a key, and able to travel to a worker."""

import contextlib
import copy
import functools
import gc
import uuid
import weakref
from itertools import chain

import cloudpickle
import torch
from torch import Tensor

from rejectbench.attacks.engine.executor import Executor
from rejectbench.bench.harness.judge import Judge
from rejectbench.hashing import compute_hash, create_transient_key
from rejectbench.models.certificates import Prover
from rejectbench.models.classifier import Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.intervals import NotCertifiable
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.thresholds import Calibration

_MOST_PREPARED_WEIGHTS = 2**24
_PREPARED: "weakref.WeakKeyDictionary[Model, int]" = weakref.WeakKeyDictionary()


class Model:
    """references: real inputs, from which attacks take their starts and their sense of scale.

    network_key: shared by the operating points that have the same readings. key: that and the thresholds.
    """

    def __init__(
        self,
        name: str,
        classifier: Classifier,
        references: Tensor,
        network_key: str | None = None,
        key: str | None = None,
    ) -> None:
        self.name, self.classifier, self.references = name, classifier, references
        self.network_key = network_key or create_transient_key()
        self.key = key or self.network_key
        self.operations_hash: str | None = None
        self.calibration: Calibration | None = None
        self._judges: dict[torch.device, Judge] = {}
        self._executors: dict[tuple[torch.device, bool], Executor] = {}
        self._provers: dict[torch.device, Prover | None] = {}

    def replace_rule(self, name: str, classifier: Classifier) -> "Model":
        """Return this network with other thresholds, or with its rule restated in log-odds."""
        has_same_detector = classifier.detector is self.classifier.detector
        network_key = self.network_key if has_same_detector else compute_hash(self.network_key, "log-odds")
        pairs = zip(classifier.conditions, self.classifier.conditions, strict=True)
        rule = [(new.threshold, new.confidence is old.confidence) for new, old in pairs]
        model = Model(name, classifier, self.references, network_key, compute_hash(self.key, network_key, rule))
        model.operations_hash = self.operations_hash
        return model

    def judge(self, device: torch.device) -> Judge:
        if device not in self._judges:
            with fork_seeded_rng(0, device):
                self._judges[device] = Judge(
                    _on(self.classifier, device), to_float_inputs(self.references[:8]).to(device)
                )
        return self._judges[device]

    def executor(self, device: torch.device, compiled: bool = False) -> Executor:
        if (device, compiled) not in self._executors:
            if device.type == "cpu":
                self._make_room()
            with fork_seeded_rng(0, device):
                references = to_float_inputs(self.references).to(device)
                self._executors[device, compiled] = Executor(self.judge(device).classifier, references, compiled)
        return self._executors[device, compiled]

    def _make_room(self) -> None:
        """A CPU's fast copy can be ten times the size of the weights, so only the latest ones are kept."""
        _PREPARED[self] = self._weights
        while sum(_PREPARED.values()) > _MOST_PREPARED_WEIGHTS and (oldest := next(iter(_PREPARED))) is not self:
            del _PREPARED[oldest]
            oldest._executors.clear()
            gc.collect()  # an executor refers to itself

    def prover(self, device: torch.device) -> Prover | None:
        """None if the model is not certifiable."""
        if device not in self._provers:
            judge, self._provers[device] = self.judge(device), None
            with contextlib.suppress(NotCertifiable), fork_seeded_rng(0, device):
                self._provers[device] = Prover(judge.classifier, to_float_inputs(self.references[:2]).to(device))
        return self._provers[device]

    @functools.cached_property
    def seconds_per_gradient(self) -> float:
        """A guess for one CPU core, good enough to order jobs. It is no timing, so plans are repeatable."""
        return 1e-4 * max(0.1, self.references[0].numel() / 784 * (self._weights / 20_000) ** 0.5)

    @property
    def _weights(self) -> int:
        return sum(weight.numel() for weight in self.classifier.parameters())

    @functools.cached_property
    def _parcel(self) -> tuple[str, bytes]:
        fields = (self.name, _on(self.classifier, torch.device("cpu")), self.references, self.network_key, self.key)
        return uuid.uuid4().hex, cloudpickle.dumps(fields)

    def __reduce__(self) -> tuple:
        return _unpacked, self._parcel


@functools.lru_cache(maxsize=64)
def _unpacked(identity: str, parcel: bytes) -> Model:
    """Cached, so that a worker prepares each model once for all of its jobs. The bytes come from this run."""
    return Model(*cloudpickle.loads(parcel))


def _on(classifier: Classifier, device: torch.device) -> Classifier:
    """The classifier itself if it is on `device`, else a copy: the user's own is never moved."""
    tensors = chain(classifier.parameters(), *(part.buffers() for part in classifier.children()))
    if all(tensor.device == device for tensor in tensors):
        return classifier
    try:  # unlike `deepcopy`, this also copies closures, so that a detector calls the moved modules
        return cloudpickle.loads(cloudpickle.dumps(classifier)).to(device)
    except Exception:  # users' models can hold anything
        return copy.deepcopy(classifier).to(device)
