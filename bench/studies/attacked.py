"""Studies that run an attack: two seeds of one recipe, Figures 10 and 11, and the audit at many thresholds."""

import math

import pandas as pd
import torch
from torch import Tensor

from rejectbench.attacks.base import ATTACKS
from rejectbench.attacks.goal import NO_LABEL, Goal
from rejectbench.bench.data.dataset import Split
from rejectbench.bench.harness.attacking import AttackTask, Shard, create_shard, rubbish_images
from rejectbench.bench.harness.frames import unpack
from rejectbench.bench.harness.judge import FOOLED
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.workers import Site
from rejectbench.bench.studies.images import as_text
from rejectbench.models.inputs import to_float_inputs


def _targeted_lbfgs(model: Model, shard: Shard, goal: str, site: Site) -> tuple[pd.DataFrame, Tensor]:
    """The successful records, and their points."""
    result = AttackTask(model, ATTACKS["lbfgs"], shard, {goal: (math.inf,)}, "l2", 0)(site)
    records = unpack(result["records"])
    records = records[records.outcome == FOOLED]
    # A success that needed no change has no stored point.
    points = torch.cat([result["points"], to_float_inputs(shard.x)])
    return records, points[records.point.where(records.point >= 0, records["index"] + len(result["points"])).tolist()]


def seed_transfer(source: Model, other: Model, test: Split, site: Site) -> pd.DataFrame:
    """How a network answers the L-BFGS examples of its twin from another seed."""
    records, points = _targeted_lbfgs(source, create_shard(*test), "targeted", site)
    answers = other.judge(site.device).answer(points)[0].cpu().numpy()
    table = records[["index", "label", "target"]].assign(model=source.name, judged_by=other.name, answer=answers)
    return table[records.point >= 0]


def adversarial_images(model: Model, test: Split, site: Site) -> pd.DataFrame:
    """The first test image of each digit and one rubbish image, each turned into every class.

    The images are rounded to 8 bits, and `holds` is the verdict on the rounded image.
    """
    firsts = torch.stack([(test.labels == digit).nonzero()[0, 0] for digit in range(10)])
    noise = create_shard(rubbish_images(tuple(test.x.shape[1:]), 0, 1), torch.tensor([NO_LABEL]))
    frames = []
    for goal, shard in (("targeted", create_shard(*test.rows(firsts))), ("rubbish", noise)):
        records, points = _targeted_lbfgs(model, shard, goal, site)
        made = torch.tensor((records.target == records.prediction).tolist())
        records, points = records[made.numpy()], points[made]
        labels = torch.cat([shard.labels, torch.tensor(records.label.tolist(), dtype=torch.long)])
        targets = torch.cat([shard.labels, torch.tensor(records.target.tolist()).long()])
        images = (torch.cat([to_float_inputs(shard.x), points]) * 255).round().byte()
        holds = Goal(labels, targets, labels).reached(model.judge(site.device).answer(images)[0].cpu())
        frames.append(
            pd.DataFrame(
                {
                    "label": labels.numpy(),
                    "target": targets.numpy(),
                    "holds": holds.int().numpy(),
                    "pixels": as_text(images),
                }
            )
        )
    return pd.concat(frames).assign(model=model.name)


def audit_at_threshold(model: Model, test: Split, eps: float, site: Site) -> pd.DataFrame:
    task = AttackTask(
        model, ATTACKS["audit"], create_shard(*test), {"untargeted": (eps,)}, "linf", 0, with_controls=False
    )
    records = unpack(task(site)["records"])
    return records[["index", "label", "eps", "outcome", "clean_prediction"]].assign(model=model.name)
