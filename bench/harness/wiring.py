"""Quick checks that a model is wired up right, before any time is spent on attacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.engine.log_domain import gives_probabilities
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.bench.data.dataset import Dataset, Split
from rejectbench.bench.harness.judge import Judge
from rejectbench.bench.harness.model import Model
from rejectbench.errors import BadInput, one_line
from rejectbench.models.classifier import INVALID, Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.rules import DetectorCondition, Reading
from rejectbench.models.seeding import fork_seeded_rng

_MIN_OOD_AUROC = 0.25  # a detector that is merely weak scores about 0.5


@dataclass
class Wiring:
    """problems: what makes the model's numbers doubtful, by a short name, with what to do."""

    inputs: int
    classes: int
    accuracy: float
    coverage: float
    output: str
    dtype: str
    random: bool
    zero_gradients: int
    nan_gradients: int
    batch_dependent: bool
    problems: dict[str, str] = field(default_factory=dict)


def sample_for_checks(data: Dataset) -> Split:
    return data.sample_test(max(4, min(200, 1_000_000 // data.test.x[0].numel())))


def check_wiring(model: Model, sample: Split, data_classes: int, device: torch.device) -> Wiring:
    """Raises `BadInput` if the model can't be evaluated on this data at all."""
    with blamed_on(model.name, tuple(sample.x.shape[1:])), fork_seeded_rng(0, device):
        return _check(model, sample, data_classes, device)


@contextmanager
def blamed_on(name: str, shape: tuple[int, ...]) -> Iterator[None]:
    """Turn whatever a model raises into one line that names it."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from error
    except SystemExit as error:
        raise BadInput(f"{name} called sys.exit({error.code!r}) on inputs of shape {list(shape)}.") from error
    except Exception as error:
        raise BadInput(f"{name} fails on inputs of shape {list(shape)}. {one_line(error)}") from error


def _check(model: Model, sample: Split, data_classes: int, device: torch.device) -> Wiring:
    x, labels = to_float_inputs(sample.x).to(device), sample.labels.to(device)
    judge = model.judge(device)
    classifier, reading = judge.classifier, judge.read(x)
    classes = reading.scores.shape[1]
    _check_shapes(judge, x[:2], classes, data_classes)
    answers, best = judge.answer(x)[0], reading.scores.argmax(dim=1)
    executor = model.executor(device)
    goal = Goal(best, torch.full_like(best, ANY_WRONG), best)
    gradient = executor.gradient(executor.margin, x, goal.labels, goal.targets, raw=True)[1].flatten(1)
    wiring = Wiring(
        inputs=len(x),
        classes=classes,
        accuracy=float((answers == labels).float().mean()),
        coverage=float((answers >= 0).float().mean()),
        output="probabilities" if gives_probabilities(classifier, x[:2]) else "scores",
        dtype=str(classifier.dtype).removeprefix("torch."),
        random=judge.is_random,
        zero_gradients=int((gradient == 0).all(dim=1).sum()),
        nan_gradients=int((~gradient.isfinite()).any(dim=1).sum()),
        batch_dependent=not judge.is_random and _depends_on_batch(judge, x[:8]),
    )
    raw_accuracy, invalid = float((best == labels).float().mean()), int((answers == INVALID).sum())
    at_chance = raw_accuracy <= min(1.5 / classes, 1 / classes + 0.05)
    if at_chance:
        _check_tuple_order(judge, x[:16], labels[:16])
    found = {
        "NaN scores": invalid and f"{invalid} of {len(x)} clean inputs get NaN scores. They count as errors.",
        "at chance": at_chance
        and f"Clean accuracy is at chance ({raw_accuracy:.0%}). Check the labels, the weights and the normalisation; "
        "scores must be high for the right class.",
        "rejects all": not wiring.coverage
        and not invalid
        and "It rejects every input. Check the threshold's sign and scale.",
        "zero gradients": wiring.zero_gradients > len(x) // 20
        and f"The gradient is zero for {wiring.zero_gradients} of {len(x)} inputs. "
        "Give a differentiable stand-in as Classifier(..., substitute=...).",
        "NaN gradients": wiring.nan_gradients
        and f"The gradient isn't finite for {wiring.nan_gradients} of {len(x)} inputs. Look for a sqrt or log at 0.",
        "batch dependent": wiring.batch_dependent
        and "An input's scores depend on the rest of its batch. Use running statistics, not the batch's.",
        "confidence": len(x) >= 8 and _find_confidence_problem(classifier, reading),
        "detector": _find_detector_problem(judge, x, reading),
    }
    wiring.problems = {name: advice for name, advice in found.items() if isinstance(advice, str)}
    return wiring


def _check_shapes(judge: Judge, x: Tensor, classes: int, data_classes: int) -> None:
    if classes < data_classes:
        raise BadInput(f"It gives {classes} scores, but the labels go up to {data_classes - 1}.")
    if classes != data_classes and any(table.shape[1] == data_classes for table in _other_outputs(judge, x)):
        raise _ambiguous()


def _check_tuple_order(judge: Judge, x: Tensor, labels: Tensor) -> None:
    if any((table.argmax(dim=1) == labels).float().mean() > 0.7 for table in _other_outputs(judge, x)):
        raise _ambiguous()


def _ambiguous() -> BadInput:
    return BadInput(
        "It returns several tensors, and the first isn't the class scores. Return the scores first, or alone."
    )


def _other_outputs(judge: Judge, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        output = judge.classifier.network_output(x)
    others = output[1:] if isinstance(output, tuple | list) and not hasattr(output, "logits") else ()
    return [table for table in others if isinstance(table, Tensor) and table.dim() == 2]


def _depends_on_batch(judge: Judge, x: Tensor) -> bool:
    half = (len(x) + 1) // 2
    together, apart = judge.read(x), judge.read(torch.cat([x[:half], 1 - x[half:]]))
    precision = max(1e-4, 8 * torch.finfo(judge.classifier.dtype).eps)
    pairs = [
        (ours[:half].nan_to_num(0, 0, 0), theirs[:half].nan_to_num(0, 0, 0))
        for ours, theirs in zip(together, apart, strict=True)
    ]
    return any(bool((ours - theirs).abs().max() > precision * ours.abs().max()) for ours, theirs in pairs)


@torch.no_grad()
def _find_confidence_problem(classifier: Classifier, reading: Reading) -> str | None:
    top = reading.scores.topk(2, dim=1).values
    confidences = [part.measure(reading, reading.scores.argmax(dim=1)) for part in classifier.active_conditions]
    if confidences and all((confidence == confidence[0]).all() for confidence in confidences):
        return "The confidence is the same for every input, so it can't tell any apart."
    for confidence in confidences:
        values = torch.stack([confidence, top[:, 0], top[:, 0] - top[:, 1]])
        agreement = torch.corrcoef((values[:, :, None] > values[:, None]).sum(dim=2).float())[0, 1:]  # of the ranks
        if agreement.min() < -0.6 and agreement.max() < 0:
            return "The confidence falls as the model gets surer. High must mean accept: negate it."
    return None


def _find_detector_problem(judge: Judge, x: Tensor, reading: Reading) -> str | None:
    """Compare the detector's output on clean inputs with its output on noise, which is out of any distribution."""
    if not any(isinstance(condition, DetectorCondition) for condition in judge.classifier.conditions):
        return None
    uniform = noise.uniform(torch.arange(len(x), device=x.device), x[0].numel()).view_as(x)
    for ood_inputs in (uniform, uniform.round()):
        differences = reading.side[:, None] - judge.read(ood_inputs).side
        if not (differences.sign().mean() + 1) / 2 < _MIN_OOD_AUROC:
            return None
    return "The detector scores noise higher than clean inputs. High must mean accept: negate it, and its threshold."
