"""Running an attack's steps: finished rows are dropped, and on CUDA each step is one graph replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rejectbench.models.graphs import Replayed

_STEPS_BETWEEN_LOOKS = 10  # on a GPU, looking for finished rows makes the host wait


def rows_of[State: tuple](state: State, rows: Tensor) -> State:
    return type(state)(*(column[rows] for column in state))


class Loop[State: tuple]:
    """Repeats `step(state, setting)`, which must be free of branches on tensors' values.

    `State` is a NamedTuple of tensors, each with one row for each search.
    A row that is `finished` may be stepped again before it is dropped, so its result must stay as it is.
    """

    def __init__(
        self, step: Callable[[State, Tensor], State], finished: Callable[[State], Tensor] | None = None
    ) -> None:
        self._finished = finished
        self._state_type: Any = None
        self._step = Replayed(lambda setting, *columns: step(self._state_type(*columns), setting))

    def run(self, state: State, settings: Tensor | int) -> State:
        """settings: one row for each step, or just the number of steps."""
        self._state_type, device = type(state), state[0].device
        on_cpu = device.type == "cpu"
        settings = torch.arange(settings, device=device) if isinstance(settings, int) else settings
        whole, rows = None, torch.arange(len(state[0]), device=device)
        for number, setting in enumerate(settings):
            if self._finished and (on_cpu or number % _STEPS_BETWEEN_LOOKS == 0):
                finished = self._finished(state)
                open_rows = len(rows) - int(finished.sum())
                if not open_rows:
                    break
                if (size := _rounded_up(open_rows, on_cpu)) < len(rows):
                    whole = _written_back(whole, rows, state)
                    keep = finished.byte().argsort(stable=True)[:size]
                    state, rows = rows_of(state, keep), rows[keep]
            state = self._state_type(*self._step(setting, *state))
        return state if whole is None else _written_back(whole, rows, state)


def _rounded_up(rows: int, on_cpu: bool) -> int:
    """Each new batch size costs a kernel's compilation or a graph's capture, so few sizes are used."""
    step = 2 ** max(0, rows.bit_length() - 4) if on_cpu else max(256, 2 ** (rows - 1).bit_length())
    return -(-rows // step) * step


def _written_back[State: tuple](whole: State | None, rows: Tensor, part: State) -> State:
    if whole is None:
        return type(part)(*(column.clone() for column in part))
    for column, values in zip(whole, part, strict=True):
        column[rows] = values
    return whole
