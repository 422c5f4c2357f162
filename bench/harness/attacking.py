"""One job: one attack on one model, for one shard of the inputs."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rejectbench.attacks import noise
from rejectbench.attacks.audit import Audit
from rejectbench.attacks.base import Attack, Candidates
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import ANY_WRONG, MAX_TARGETS, NO_LABEL, Goal, likeliest_wrong_classes
from rejectbench.bench.harness.frames import pack
from rejectbench.bench.harness.judge import ERROR, FOOLED, REJECTED, Verdict
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.workers import Site
from rejectbench.errors import BadInput
from rejectbench.models.classifier import REJECT
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.output_functions import compute_softmax_outputs
from rejectbench.models.rules import Reading
from rejectbench.models.seeding import fork_seeded_rng

ZERO_GRADIENT, NAN_GRADIENT = "zero gradient", "NaN gradient"
_UNBOUNDED_INPUTS = 8  # the first so many are also attacked with no budget, as a control


class Shard(NamedTuple):
    """indices: each input's row in its data set. offset: the position of the first input in the run's sample."""

    x: Tensor
    labels: Tensor
    indices: Tensor
    offset: int = 0


def create_shard(x: Tensor, labels: Tensor, offset: int = 0) -> Shard:
    """Return a shard of consecutive rows."""
    return Shard(x, labels, torch.arange(len(x)) + offset, offset)


class _Rows(NamedTuple):
    x: Tensor
    goal: Goal
    names: pd.DataFrame  # goal, index, label, target

    def where(self, mask: np.ndarray) -> "_Rows":
        rows = torch.from_numpy(mask.nonzero()[0]).to(self.x.device)
        return _Rows(self.x[rows], self.goal[rows], self.names[mask])

    def within(self, eps: float) -> "_Rows":
        return self._replace(goal=dataclasses.replace(self.goal, eps=eps))


def rubbish_images(shape: tuple[int, ...], start: int, stop: int) -> Tensor:
    """N(0.5, 0.1^2) noise. Image i is the same in every run, so that runs can be compared input by input."""
    shares = noise.uniform(noise.derive(torch.arange(start, stop), 0x0B15), int(np.prod(shape)))
    return (0.5 + 0.1 * torch.special.ndtri(shares.double() + 2**-25)).float().clamp(0, 1).view(-1, *shape)


@dataclass(frozen=True)
class AttackTask:
    """budgets: for each goal, its eps values; infinity for an attack that looks for the nearest success."""

    model: Model
    attack: Attack
    shard: Shard
    budgets: dict[str, tuple[float, ...]]
    norm: str
    seed: int
    compiled: bool = False
    with_controls: bool = True

    def __call__(self, site: Site) -> dict:
        """Records and controls, and the successful points, to which the records' `point` column refers."""
        executor = self.model.executor(site.device, self.compiled and site.device.type == "cuda")
        kept = [torch.empty(0, *self.shard.x.shape[1:])]
        with fork_seeded_rng(self.seed * 1_000_003 + self.shard.offset, site.device):
            rows = self._rows(executor)
            records, controls, successes = [], [], pd.DataFrame()
            budgets = sorted({eps for values in self.budgets.values() for eps in values})
            for number, eps in enumerate(budgets):
                # What a smaller budget broke stays broken, and isn't attacked again.
                due = rows.names.goal.map({goal: eps in values for goal, values in self.budgets.items()}).to_numpy(bool)
                carried = rows.names.index.isin(successes.index)
                fresh = self._attack(self.attack, executor, rows.where(due & ~carried).within(eps), kept)
                current = pd.concat([successes[successes.index.isin(rows.names.index[due])], fresh]).assign(eps=eps)
                successes = pd.concat([successes, fresh[succeeded(fresh)]]) if len(fresh) else successes
                records.append(current)
                if isinstance(self.attack, Audit) and self.with_controls:
                    controls += self._controls(executor, rows, current, is_last=eps == budgets[-1])
                site.progress((number + 1) / len(budgets))
        return {"records": _packed(records), "controls": _packed(controls), "points": torch.cat(kept)}

    def detached(self) -> "AttackTask":
        """With its own copy of its inputs: a slice would carry the whole test set to a worker."""
        x, labels, indices, offset = self.shard
        return dataclasses.replace(self, shard=Shard(x.clone(), labels.clone(), indices.clone(), offset))

    def failed(self, message: str) -> dict:
        """The result of a job that crashed: an error for every input."""
        indices = self.shard.indices.numpy()
        columns = {"index": indices, "label": self.shard.labels.numpy(), "norm": self.norm, "point": -1}
        frames = [
            pd.DataFrame({"goal": goal, **columns, "eps": eps, "outcome": ERROR, "note": message})
            for goal, values in self.budgets.items()
            for eps in values
        ]
        return {"records": _packed(frames), "controls": {}, "points": torch.empty(0)}

    def _rows(self, executor: Executor) -> _Rows:
        x, labels = to_float_inputs(self.shard.x).to(executor.device), self.shard.labels.to(executor.device)
        owners, targets, kinds = [], [], []
        for kind in self.budgets:
            table = self._targets(kind, executor, x, labels)
            owners.append(torch.arange(len(x), device=x.device).repeat_interleave(table.shape[1]))
            targets.append(table.flatten())
            kinds += [kind] * table.numel()
        owner, target = torch.cat(owners), torch.cat(targets)
        index, label = self.shard.indices.to(x.device)[owner], labels[owner]
        goal = Goal(label, target, noise.derive(2 * index + (label == NO_LABEL), self.seed), self.norm)
        columns = {"index": index, "label": label, "target": target.float().masked_fill(target < 0, torch.nan)}
        return _Rows(x[owner], goal, pd.DataFrame({"goal": kinds} | {k: v.cpu().numpy() for k, v in columns.items()}))

    def _targets(self, kind: str, executor: Executor, x: Tensor, labels: Tensor) -> Tensor:
        """[inputs, targets]"""
        if kind == "targeted":
            return likeliest_wrong_classes(executor.read(x).scores, labels).sort(dim=1).values
        if kind == "rubbish" and not self.attack.bounded:
            return (
                executor.read(x).scores.topk(min(executor.classes, MAX_TARGETS + 1), dim=1).indices.sort(dim=1).values
            )
        return torch.full_like(labels, REJECT if kind == "reject" else ANY_WRONG)[:, None]

    def _attack(
        self, attack: Attack, executor: Executor, rows: _Rows, kept: list[Tensor] | None = None
    ) -> pd.DataFrame:
        if not len(rows.x):
            return pd.DataFrame()
        points, notes = rows.x.clone(), np.full(len(rows.x), "", dtype=object)
        possible = ((rows.names.goal != "reject") | executor.can_reject).to_numpy() & (rows.goal.eps > 0)
        proved = self._proved(rows, executor.device) if kept is not None else np.full(len(rows.x), np.nan)
        searches: list[tuple[Attack, np.ndarray]] = [(attack, possible)]
        if isinstance(attack, Audit):  # certified inputs are still attacked, which tests the certificates
            searches = [(attack, possible & (proved != 1)), (attack.shorten_search(), possible & (proved == 1))]
        for search, row_mask in searches:
            if not row_mask.any():
                continue
            part = rows.where(row_mask)
            with torch.enable_grad():
                found = search(executor, part.x.clone(), part.goal)
            found = found if isinstance(found, Candidates) else Candidates(found, [""] * len(part.x))
            if not isinstance(found.points, Tensor) or found.points.shape != part.x.shape:
                raise BadInput(f"An attack must return a tensor shaped like its inputs, {list(part.x.shape)}.")
            points[torch.tensor(row_mask, device=points.device)], notes[row_mask] = (
                found.points.detach().to(points),
                found.notes,
            )
        verdict = self.model.judge(executor.device)(rows.x, points, rows.goal)
        frame = rows.names.assign(norm=self.norm, outcome=verdict.outcomes, **self._measures(rows, verdict))
        frame["proved"] = proved
        frame["gradient"] = _gradient_faults(executor, rows)
        frame["note"] = np.where(frame.outcome == ERROR, verdict.faults, np.where(proved == 1, "", notes))
        keep = (succeeded(frame) & (frame.linf > 0)).to_numpy() & (kept is not None)
        frame["point"] = np.where(keep, sum(map(len, kept or [])) + keep.cumsum() - 1, -1)
        if kept is not None:
            kept.append(verdict.points.cpu()[torch.tensor(keep)])
        return frame

    def _proved(self, rows: _Rows, device: torch.device) -> np.ndarray:
        """1 where no accepted error lies within eps, 0 where the bounds can't show that, NaN where there are none."""
        proved, asked = np.full(len(rows.x), np.nan), (rows.names.goal == "untargeted").to_numpy()
        is_box = self.norm == "linf" and self.attack.bounded
        if is_box and asked.any() and (prover := self.model.prover(device)):
            part = rows.where(asked)
            proved[asked] = prover(part.x, part.goal.labels, part.goal.eps).cpu().numpy()
        return proved

    @torch.no_grad()
    def _measures(self, rows: _Rows, verdict: Verdict) -> dict[str, np.ndarray]:
        change = (verdict.points.double() - rows.x).flatten(1).abs()
        # Distortions describe what was found; an input that resisted has none.
        found = (verdict.answers == REJECT) | torch.tensor(
            [o == FOOLED for o in verdict.outcomes], device=change.device
        )
        change = change.masked_fill(~found[:, None], torch.nan)
        classifier = self.model.judge(change.device).classifier

        def log10_output(reading: Reading, classes: Tensor) -> Tensor:
            logs = (classifier.log_outputs or compute_softmax_outputs)(classifier, reading).gather(
                1, classes.clamp(min=0)[:, None]
            )[:, 0]
            return (logs / np.log(10)).masked_fill(classes < 0, torch.nan)

        columns = {
            "rmsd": change.square().mean(dim=1).sqrt(),
            "mad": change.mean(dim=1),
            "linf": change.amax(dim=1),
            "l2": change.norm(dim=1),
            "clean_prediction": verdict.clean_answers,
            "prediction": verdict.answers,
            "clean_log10_confidence": log10_output(verdict.clean_reading, rows.goal.labels),
            "log10_confidence": log10_output(verdict.reading, verdict.answers).masked_fill(~found, torch.nan),
        }
        return {name: values.cpu().numpy() for name, values in columns.items()}

    def _controls(self, executor: Executor, rows: _Rows, audited: pd.DataFrame, is_last: bool) -> list[pd.DataFrame]:
        """What the same audit finds when it can't see the reject rule, and when it has no budget."""
        assert isinstance(self.attack, Audit)
        untargeted = audited[audited.goal == "untargeted"] if len(audited) else audited
        if not len(untargeted):
            return []
        eps, controls = float(untargeted.eps.iloc[0]), []
        if executor.can_reject:  # a blind attack can only succeed where there is a success to find
            fooled = rows.names.index.isin(untargeted.index[untargeted.outcome == FOOLED])
            blind = self._attack(self.attack, executor.blind(), rows.where(fooled).within(eps))
            controls.append(blind.assign(attack="blind", eps=eps))
        if is_last and eps > 0:
            first_indices = self.shard.indices[: max(0, _UNBOUNDED_INPUTS - self.shard.offset)].tolist()
            survivors = untargeted.index[(untargeted.outcome != FOOLED) & untargeted["index"].isin(first_indices)]
            whole_box = 1.0 if self.norm == "linf" else rows.x[0].numel() ** 0.5
            unaided = dataclasses.replace(self.attack, examples=False)  # else it could just return another image
            unbounded = self._attack(unaided, executor, rows.where(rows.names.index.isin(survivors)).within(whole_box))
            controls.append(unbounded.assign(attack="unbounded", eps=np.inf))
        return controls


def succeeded(frame: pd.DataFrame) -> pd.Series:
    return (frame.outcome == FOOLED) | ((frame.outcome == REJECTED) & (frame.goal == "reject"))


def _gradient_faults(executor: Executor, rows: _Rows) -> np.ndarray:
    """For each row, what is wrong with the gradient at its clean input, if anything."""
    inputs, owner = rows.goal.inputs()
    labels = rows.goal.labels[inputs]
    gradient = executor.gradient(executor.margin, rows.x[inputs], labels, torch.full_like(labels, ANY_WRONG), raw=True)[
        1
    ]
    fault = torch.where(~gradient.isfinite().flatten(1).all(dim=1), 2, (gradient == 0).flatten(1).all(dim=1).long())
    return np.array(["", ZERO_GRADIENT, NAN_GRADIENT], dtype=object)[fault[owner].cpu().numpy()]


def _packed(frames: list[pd.DataFrame]) -> dict:
    frames = [frame for frame in frames if len(frame)]
    if not frames:
        return {}
    whole = pd.concat(frames, ignore_index=True)
    return pack(whole.assign(eps=whole.eps.replace(np.inf, np.nan)))
