"""Jobs that only run models forward: on clean sets, and on each other's adversarial examples."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from rejectbench.bench.data.dataset import Split
from rejectbench.bench.harness.frames import pack
from rejectbench.bench.harness.judge import Judge
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.workers import Site
from rejectbench.models.acceptance import AcceptanceScale
from rejectbench.models.classifier import Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.log_odds import to_log_odds
from rejectbench.models.rules import OUT_OF_DISTRIBUTION, Reading, softmax_log_odds
from rejectbench.models.seeding import fork_seeded_rng

_SCALE_INPUT_COUNT = 256  # reference inputs on which the spread of each condition is measured


def answers_of(models: list[Model], x: Tensor, device: torch.device) -> Iterator[tuple[Model, Tensor, Reading]]:
    """Each model's answers. The operating points of one network share its forward passes."""
    readings: dict[str, Reading] = {}
    for model in models:
        judge = model.judge(device)
        if model.network_key in readings and not judge.is_random:
            answers = judge.classifier.decide(readings[model.network_key])
        else:
            answers, readings[model.network_key] = judge.answer(x)
        yield model, answers.cpu(), readings[model.network_key]


@torch.no_grad()
def score(models: list[Model], inputs: Split, site: Site) -> dict:
    """By model key: each input's answer, acceptance score and SNR, and the share of its labels that agree."""
    tables, labels = {}, inputs.labels.view(len(inputs.x), -1)
    for model, answers, reading in answers_of(models, inputs.x, site.device):
        with fork_seeded_rng(0, site.device):
            acceptance_scores = _compute_acceptance_scores(model, inputs.x, reading, site.device)
        columns = {
            "index": torch.arange(len(answers)),
            "label": labels.mode(dim=1).values,
            "best": reading.scores.argmax(dim=1),
            "agreement": (labels == reading.scores.argmax(dim=1, keepdim=True).cpu()).double().mean(dim=1),
            "prediction": answers,
            "confidence": acceptance_scores,
            "ood_confidence": _compute_ood_confidence(model.judge(site.device).classifier, reading),
            "snr_log_odds": softmax_log_odds(reading.scores),  # the SNR itself rounds to 1
        }
        tables[model.key] = pack(pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()}))
    return tables


def _compute_acceptance_scores(model: Model, x: Tensor, reading: Reading, device: torch.device) -> Tensor:
    judge = model.judge(device)
    restated = to_log_odds(judge.classifier, model.references).classifier
    if restated.detector is not judge.classifier.detector:
        judge = Judge(restated, to_float_inputs(model.references[:8]).to(device))
        reading = judge.read(x)
    reference = judge.read(model.references[:_SCALE_INPUT_COUNT]) if len(restated.conditions) > 1 else reading
    return AcceptanceScale(restated, reference).compute_scores(reading)


def _compute_ood_confidence(classifier: Classifier, reading: Reading) -> Tensor:
    """Return the confidence of the one condition that rejects as "out of distribution", or else NaN."""
    conditions = [condition for condition in classifier.conditions if condition.reason == OUT_OF_DISTRIBUTION]
    if len(conditions) != 1:
        return torch.full_like(reading.side, torch.nan)
    return conditions[0].measure(reading, reading.scores.argmax(dim=1))


def transfer(models: list[Model], points: Tensor, site: Site) -> dict:
    """By model key: its answers to `points`."""
    return {model.key: answers.int() for model, answers, _ in answers_of(models, points, site.device)}
