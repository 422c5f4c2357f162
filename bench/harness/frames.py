"""Tables as tensors and strings, which the cache can load without unpickling any code."""

import numpy as np
import pandas as pd
import torch


def pack(frame: pd.DataFrame) -> dict:
    packed: dict = {}
    for name, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            packed[name] = torch.from_numpy(column.to_numpy(copy=True))
        else:
            codes, texts = pd.factorize(column.fillna(""))
            packed[name] = [torch.from_numpy(codes).int(), [str(text) for text in texts]]
    return packed


def unpack(packed: dict) -> pd.DataFrame:
    return pd.DataFrame(
        {
            name: np.array(column[1], dtype=object)[column[0].numpy()] if isinstance(column, list) else column.numpy()
            for name, column in packed.items()
        }
    )
