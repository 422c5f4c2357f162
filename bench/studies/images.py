"""Images in stored tables, so that figures can be drawn again without the data."""

import pandas as pd
from torch import Tensor

from rejectbench.bench.harness.workers import Site
from rejectbench.models.inputs import to_float_inputs


def as_text(images: Tensor) -> list[str]:
    """8-bit pixels in hexadecimal, after an "x" that keeps them from reading as a number."""
    return ["x" + image.numpy().tobytes().hex() for image in (to_float_inputs(images) * 255).round().byte()]


def samples(name: str, images: Tensor, site: Site) -> pd.DataFrame:
    """Figure 5 of the second paper."""
    return pd.DataFrame({"set": name, "pixels": as_text(images)})
