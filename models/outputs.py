"""Finding the class scores in whatever a network returns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rejectbench.errors import BadInput

_SCORE_NAMES = ("logits", "scores", "logit", "out", "output")
_ADVICE = "Return one [batch, classes] tensor, or name it 'logits'."


def class_scores(output: object, batch: int) -> Tensor:
    """The [batch, classes] scores, in at least float32. Of a plain tuple, they are the first item."""
    scores = find_scores(output)
    if scores.dim() == 1 and batch == 1:  # `squeeze()` took the batch away
        scores = scores[None]
    if scores.dim() > 2 and scores.shape[2:].numel() == 1:
        scores = scores.flatten(1)
    if scores.dim() != 2 or len(scores) != batch or scores.shape[1] < 2 or not scores.is_floating_point():
        raise BadInput(
            f"The model returned {scores.dtype} of shape {list(scores.shape)}. "
            "Return one float score for each class, as [batch, classes]; for one logit z, return [-z, z]."
        )
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def find_scores(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    for name in _SCORE_NAMES:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor):
            return named
    if isinstance(output, tuple | list) and output:
        return find_scores(output[0])
    if isinstance(output, Mapping):
        tables = [value for value in output.values() if isinstance(value, Tensor) and value.dim() == 2]
        if len(tables) == 1:
            return tables[0]
        raise BadInput(f"The model returned {list(output)}, and any could be the class scores. {_ADVICE}")
    raise BadInput(f"The model returned a {type(output).__name__}. {_ADVICE}")
