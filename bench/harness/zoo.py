"""Building the chosen models, training them where needed, and setting their operating points."""

from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from rejectbench.bench.data.dataset import Dataset
from rejectbench.bench.harness.choices import Choice
from rejectbench.bench.harness.data_fit import check_data_fit, check_layout
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.model_identity import compute_weights_hash, identify_model
from rejectbench.bench.harness.runner import Runner
from rejectbench.bench.harness.wiring import blamed_on
from rejectbench.bench.harness.workers import Job, Site
from rejectbench.bench.user_code import call_factory, enter_user_code, get_factory_path
from rejectbench.errors import BadInput
from rejectbench.hashing import TransientKey, compute_hash
from rejectbench.models.classifier import Classifier, as_classifier
from rejectbench.models.inputs import validate_layout
from rejectbench.models.isolation import isolate_classifier
from rejectbench.models.module_state import preserve_state
from rejectbench.models.output_functions import infer_output_function
from rejectbench.models.precision import use_standard_settings
from rejectbench.models.pretrained import load_pretrained_network
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.spec import MODELS, ModelSpec
from rejectbench.models.thresholds import Calibrator
from rejectbench.models.trained_weights import (
    cache_weights,
    compute_training_key,
    create_trained_network,
    load_cached_network,
)
from rejectbench.models.training import train


class Zoo:
    """Builds models for one data set, each network once. On exit it restores the users' modules.

    weights: where a registered model's weights may come from. Missing ones are trained.
    layout: the layout that users' models expect.
    attacked_data: the data that users' models are checked against; None skips the checks.
    """

    def __init__(
        self,
        data: Dataset,
        runner: Runner,
        weights: Literal["pretrained or cached", "cached", "retrained"] = "pretrained or cached",
        layout: str | None = None,
        attacked_data: Dataset | None = None,
    ) -> None:
        self.data, self.runner, self._weights = data, runner, weights
        self._layout, self._attacked_data = validate_layout(layout, "--layout"), attacked_data
        self._networks: dict[str, nn.Module] = {}  # by model name
        self._models: dict[object, Model] = {}  # by `Choice.source_id`
        self._built_states: list[tuple[Model, Path, str]] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> "Zoo":
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    @cached_property
    def references(self) -> Tensor:
        """Held-out training inputs where there are any. They don't change with `--samples`."""
        count = max(16, min(1000, 4_000_000 // self.data.test.x[0].numel()))
        return (self.data.held_out if self.data.can_train else self.data.sample_test(count)).x[:count].clone()

    def models(self, choices: list[Choice]) -> list[Model]:
        self.networks([choice.source for choice in choices if isinstance(choice.source, ModelSpec)])
        models = [self._get_model(choice) for choice in choices]
        self._check_factories_are_independent()
        return [self._apply_operating_point(*pair) for pair in zip(models, choices, strict=True)]

    def networks(self, specs: list[ModelSpec]) -> list[nn.Module]:
        """The trained networks. Those without stored weights are trained now."""
        jobs = self.training_jobs(specs)
        for job, result in self.runner.compute("Training", list(jobs)):
            if "error" in result:
                raise BadInput(self.runner.failures[-1])
            self.runner.report_cache_error(cache_weights(job.key, result["state"]))
            for spec in jobs[job]:
                self._networks[spec.name] = create_trained_network(spec, self.data, result["state"])
        return [self._networks[spec.name] for spec in specs]

    def training_jobs(self, specs: list[ModelSpec]) -> dict[Job, list[ModelSpec]]:
        """Load the weights that are stored, and return a job for each distinct recipe among the others."""
        untrained_specs: dict[str, list[ModelSpec]] = {}
        for spec in {spec.name: spec for spec in specs if spec.name not in self._networks}.values():
            network = load_pretrained_network(spec, self.data) if self._weights == "pretrained or cached" else None
            if network is None:
                with blamed_on(spec.name, self.data.shape):
                    key = compute_training_key(spec, self.data)
                    network = None if self._weights == "retrained" else load_cached_network(spec, self.data, key)
            if network is None:
                untrained_specs.setdefault(key, []).append(spec)
            else:
                self._networks[spec.name] = network
        return {self._create_training_job(key, group[0]): group for key, group in untrained_specs.items()}

    def _create_training_job(self, key: str, spec: ModelSpec) -> Job:
        x, labels = self.data.train
        work = partial(partial, _train, spec, x, labels, self.data.classes, key)
        return Job(f"train {spec.name}", key, 2e-7 * x.numel() * spec.recipe.epochs, work)

    def _get_model(self, choice: Choice) -> Model:
        if choice.source_id not in self._models:
            self._models[choice.source_id] = self._build_model(choice.network_name, choice.source)
        return self._models[choice.source_id]

    def _build_model(self, name: str, source: ModelSpec | str | nn.Module) -> Model:
        if isinstance(source, ModelSpec):
            # The papers' studies use networks that aren't registered.
            path = MODELS.get_source_path(source.name) if source.name in MODELS else Path(__file__)
            with blamed_on(name, self.data.shape):
                return self._prepare_model(name, source.build_classifier(self._networks[source.name]), path)
        if not isinstance(source, str):
            return self._prepare_users_model(name, as_classifier(source), None)
        with enter_user_code(path := get_factory_path(source)):
            classifier = as_classifier(call_factory(source))  # type: ignore[arg-type]
            with use_standard_settings():
                model = self._prepare_users_model(name, classifier, path)
        self._built_states.append((model, path, _describe_state(model, model.key)))
        return model

    def _check_factories_are_independent(self) -> None:
        """Refuse a factory that changed an earlier one's model, as by loading weights into a shared network."""
        for model, path, state in self._built_states[:-1]:
            if _describe_state(model, identify_model(model.classifier, self.references, path).key) != state:
                raise BadInput(f"{model.name} changed when a later model was built. Let each factory create its own.")

    def _prepare_users_model(self, name: str, classifier: Classifier, source_path: Path | None) -> Model:
        classifier = classifier.replace(layout=classifier.layout or self._layout)
        with blamed_on(name, self.data.shape):
            try:
                model = self._prepare_model(name, classifier, source_path)
            except Exception as error:
                with preserve_state(classifier):
                    check_layout(classifier, self.references[:2], error)
                raise
            if self._attacked_data is not None:
                check_data_fit(model.judge(self.runner.device), self._attacked_data)
        return model

    def _prepare_model(self, name: str, classifier: Classifier, source_path: Path | None) -> Model:
        classifier = self._cleanup.enter_context(isolate_classifier(classifier, self.references))
        if classifier.log_outputs is None:
            with fork_seeded_rng(0, classifier.input_device):
                classifier.log_outputs = infer_output_function(classifier, self.references[:2])
        identity = identify_model(classifier, self.references, source_path)
        model = Model(name, classifier, self.references, identity.key)
        model.operations_hash = identity.operations_hash
        return model

    def _apply_operating_point(self, model: Model, choice: Choice) -> Model:
        if not choice.point:
            if self._attacked_data and model.classifier.detector is not None and model.classifier.threshold is None:
                raise BadInput(
                    f"{choice.name}: its detector has no threshold, so it would never reject. "
                    "Give Classifier a threshold, or use calibrate or an operating point such as @cov95."
                )
            return model if model.name == choice.name else model.replace_rule(choice.name, model.classifier)
        x, labels = self.data.held_out
        rate = float(choice.point.removeprefix("cov")) / 100
        accuracy, coverage = (None, rate) if choice.point.startswith("cov") else (rate, None)
        try:
            with fork_seeded_rng(0, model.classifier.input_device):
                calibrator = Calibrator(model.classifier, x, partial(self._read_held_out, model))
                calibration = calibrator.calibrate(labels, accuracy, coverage)
        except BadInput as error:
            raise BadInput(f"{choice.name}: {error} Choose another operating point, such as @cov95.") from error
        if calibration.tie_message:
            self.runner.warn(f"{choice.name}: {calibration.tie_message}")
        calibrated = model.replace_rule(choice.name, calibration.classifier)
        calibrated.calibration = calibration
        return calibrated

    def _read_held_out(self, model: Model, classifier: Classifier) -> Reading:
        """The operating points of one network share the reading."""
        if classifier.detector is not model.classifier.detector:
            model = model.replace_rule(model.name, classifier)
        key = compute_hash("held out", model.network_key, self.data.identity, self.runner.environment)
        if not (stored := self.runner.stored(key)):
            with fork_seeded_rng(0, self.runner.device):
                reading = model.judge(self.runner.device).read(self.data.held_out.x)
            stored = {name: part.cpu() for name, part in reading._asdict().items()}
            self.runner.store(key, stored)
        return Reading(**{name: part.to(classifier.input_device) for name, part in stored.items()})


def _describe_state(model: Model, key: str) -> str:
    return compute_weights_hash(model.classifier) if isinstance(model.key, TransientKey) else key


def _train(spec: ModelSpec, x: Tensor, labels: Tensor, classes: int, key: str, site: Site) -> dict:
    network = train(spec, x, labels, classes, site.device, key, lambda done: site.progress(done / spec.recipe.epochs))
    return {"state": dict(network.state_dict())}
