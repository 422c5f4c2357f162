"""The one judge. It re-scores every candidate on the untouched model, in full precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from rejectbench.attacks.balls import choose
from rejectbench.attacks.engine.chunks import chunker_for
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.models.classifier import INVALID, REJECT, Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.randomness import is_randomized
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng

FOOLED, REJECTED, RESISTED, ERROR = "fooled", "rejected", "resisted", "error"
VOTES = 101  # fresh draws of a random model; its answer is the commonest
BUDGET_TOLERANCE = 1e-6  # absolute, and again relative to eps: float32 can't hold x + eps exactly
_JUDGE_SEED = 0x5EED  # attacks draw from other seeds


class Verdict(NamedTuple):
    outcomes: list[str]
    faults: list[str]  # why a candidate is an error
    points: Tensor  # the candidate, or the clean input where that is a success already
    answers: Tensor
    reading: Reading
    clean_answers: Tensor
    clean_reading: Reading


class Judge:
    def __init__(self, classifier: Classifier, examples: Tensor) -> None:
        """examples: a few inputs on the classifier's device."""
        self.classifier, self.device = classifier, examples.device
        self._chunked = chunker_for(classifier, examples)
        with fork_seeded_rng(_JUDGE_SEED, self.device):
            self.is_random = is_randomized(classifier, examples[: min(8, self._chunked.rows)])

    @torch.no_grad()
    def read(self, x: Tensor) -> Reading:
        return Reading(*self._chunked(lambda chunk: self.classifier.read(to_float_inputs(chunk.to(self.device))), x))

    @torch.no_grad()
    def answer(self, x: Tensor) -> tuple[Tensor, Reading]:
        """Labels, `REJECT` or `INVALID`; and the reading, which for a random model is that of one draw."""
        with fork_seeded_rng(_JUDGE_SEED, self.device):
            reading = self.read(x)
            votes = [self.classifier.decide(reading)]
            votes += [self.classifier.decide(self.read(x)) for _ in range(VOTES - 1 if self.is_random else 0)]
        table = torch.stack(votes)
        return table.mode(dim=0).values.masked_fill((table == INVALID).any(dim=0), INVALID), reading

    def __call__(self, x: Tensor, candidates: Tensor, goal: Goal) -> Verdict:
        """A candidate counts only if it is finite, in [0, 1], within eps, accepted and wrong (or the target)."""
        inputs, owner = goal.inputs()
        clean_answers, clean_reading = self.answer(x[inputs])
        clean_answers, clean_reading = clean_answers[owner], Reading(*(part[owner] for part in clean_reading))
        errs = goal.aimed_at(goal.targets.masked_fill(goal.targets == REJECT, ANY_WRONG)).reached
        settled = errs(clean_answers) | goal.reached(clean_answers) | (clean_answers == INVALID)

        flat = candidates.flatten(1)
        checks = {
            "the candidate is not finite": ~flat.isfinite().all(dim=1),
            "the candidate is outside [0,1]": ((flat < -BUDGET_TOLERANCE) | (flat > 1 + BUDGET_TOLERANCE)).any(dim=1),
            "the candidate is outside the budget": goal.ball.distance(candidates.double(), x.double())
            > goal.eps + BUDGET_TOLERANCE * (1 + goal.eps),
        }
        illegal = torch.stack(list(checks.values())).any(dim=0) & ~settled
        points = choose(settled | illegal, x, candidates).clamp(0, 1)

        answers, reading = clean_answers.clone(), Reading(*(part.clone() for part in clean_reading))
        moved = (points != x).flatten(1).any(dim=1)
        if moved.any():
            answers[moved], (reading.scores[moved], reading.side[moved]) = self.answer(points[moved])
        checks = {fault: failed & illegal for fault, failed in checks.items()} | {"NaN scores": answers == INVALID}

        names = ["", *checks]
        fault = torch.stack([torch.zeros_like(illegal), *checks.values()]).byte().argmax(dim=0)
        code = torch.where(fault > 0, 3, torch.where(errs(answers), 0, torch.where(answers == REJECT, 1, 2)))
        outcomes = [(FOOLED, REJECTED, RESISTED, ERROR)[index] for index in code.tolist()]
        return Verdict(
            outcomes, [names[i] for i in fault.tolist()], points, answers, reading, clean_answers, clean_reading
        )
