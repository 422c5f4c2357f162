"""The number that attacks climb: positive exactly when a row's goal is reached."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rejectbench.attacks.goal import ANY_WRONG
from rejectbench.models.classifier import INVALID, REJECT, Classifier
from rejectbench.models.losses import is_label
from rejectbench.models.rules import Reading

UNSURE = -4
_LOWEST = -1e30  # stands in for a score of minus infinity


@dataclass(frozen=True)
class Margin:
    """Scores and confidences in units of their own typical size, so that no scale or offset matters.

    unit: the usual lead of the best class. condition_units: the spread of each active condition.
    tolerance: what a margin must exceed to be safe from rounding and from the model's randomness.
    blend: in an untargeted row's gradient, wrong classes within about this margin of the best one count too.
    """

    classifier: Classifier
    unit: float
    condition_units: Tensor
    tolerance: float = 0.0
    blend: float = 0.0

    def __call__(self, reading: Reading, labels: Tensor, targets: Tensor, weight: Tensor | float = 1) -> Tensor:
        """The sum of what is still missing: the target's lead, and each condition of its being accepted.

        weight: of the conditions against the lead; [batch, 1] or one number.
        """
        scores = reading.scores.clamp(min=_LOWEST)
        rivals = scores.masked_fill(is_label(scores, labels) & (targets != REJECT)[:, None], -torch.inf)
        answers = torch.where(targets >= 0, targets, rivals.argmax(dim=1))
        others = scores.masked_fill(is_label(scores, answers), -torch.inf).amax(dim=1, keepdim=True)
        own = scores.gather(1, answers[:, None])
        if self.blend:
            shares = (rivals.detach() / (self.blend * self.unit)).softmax(dim=1)
            blended = (shares * (scores - scores.detach())).sum(dim=1, keepdim=True) + own.detach()
            own = torch.where(targets[:, None] == ANY_WRONG, blended, own)
        lead = (own - others) / self.unit
        if not len(self.condition_units):
            return lead[:, 0].masked_fill(targets == REJECT, -1)
        slack = self._slack(Reading(scores, reading.side), answers)
        terms = torch.cat([lead, weight * slack], dim=1)
        accepted_as_answer = terms.clamp(max=0).sum(dim=1) + terms.amin(dim=1).relu()
        return torch.where(targets == REJECT, -slack.amin(dim=1), accepted_as_answer)

    def columns(self, reading: Reading) -> Tensor:
        """The scores, and for a model that rejects one more column, which wins exactly when it does."""
        scores = reading.scores.clamp(min=_LOWEST)
        if not len(self.condition_units):
            return scores
        best, answers = scores.max(dim=1)
        return torch.cat([scores, self.rejection_level(reading, best, answers)[:, None]], dim=1)

    def rejection_level(self, reading: Reading, own_scores: Tensor, answers: Tensor) -> Tensor:
        """What the answers' own scores must reach for them to be accepted."""
        return own_scores - self.unit * self._slack(reading, answers).amin(dim=1)

    def sure_answers(self, reading: Reading) -> Tensor:
        """Predictions, with `UNSURE` where the judge might see a near-tie the other way."""
        columns = self.columns(reading)
        top, answers = columns.topk(2, dim=1)
        answers = answers[:, 0].masked_fill(answers[:, 0] == reading.scores.shape[1], REJECT)
        answers = answers.masked_fill(top[:, 0] - top[:, 1] <= self.tolerance * self.unit, UNSURE)
        return answers.masked_fill(~top[:, 0].isfinite(), INVALID)

    def _slack(self, reading: Reading, answers: Tensor) -> Tensor:
        return self.classifier.slack(reading, answers).clamp(_LOWEST, -_LOWEST) / self.condition_units


@torch.no_grad()
def measured_margin(classifier: Classifier, typical: Reading, varied: Reading) -> Margin:
    """The units from readings of real inputs, and of real inputs mixed with doubtful ones."""
    top = typical.scores.topk(2, dim=1).values
    leads = top[:, 0] - top[:, 1]
    unit = _positive_or_one(leads[leads.isfinite()].median())
    slack = classifier.slack(varied, varied.scores.argmax(dim=1)).nan_to_num(torch.nan, torch.nan, torch.nan)
    units = []
    for condition, column in zip(classifier.active_conditions, slack.T, strict=True):
        spread = (column - column.nanmedian()).abs().nanmean()
        units.append(unit if condition.on_score_scale else _positive_or_one(3 * spread))
    return Margin(classifier, unit, typical.scores.new_tensor(units))


def _positive_or_one(value: Tensor) -> float:
    return float(value) if 0 < value < torch.inf else 1.0
