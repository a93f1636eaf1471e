"""transformers' cache layer of a recurrent mixer, held in the engine's states."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer

from lmkin.architecture import GatedDelta, ShortConv
from lmkin.engine.pages import PANEL
from lmkin.engine.recurrence import Recurrence

Recurrent = GatedDelta | ShortConv


def _leaving(name: str) -> Any:
    def read(layer: "RecurrentLayer") -> Any:
        layer.leave_states()
        return vars(layer)[name]

    return property(read, lambda layer, value: vars(layer).update({name: value}))


class RecurrentLayer(LinearAttentionLayer):
    """Any use of its tensors brings them up to date, so all other code works unchanged."""

    conv_states, recurrent_states = _leaving("conv_states"), _leaving("recurrent_states")
    states: list[Recurrence] | None = None
    """One for each row of the batch."""
    mixer: Recurrent

    @staticmethod
    def can_take(layer: Any, mixer: Recurrent, batch: int, past: int) -> bool:
        if (
            type(layer) not in (LinearAttentionLayer, RecurrentLayer)
            or layer.record_past
            or layer.number_of_states != 1
        ):
            return False
        if getattr(layer, "states", None):
            return len(layer.states) == batch and layer.get_seq_length() == past
        if not layer.is_conv_states_initialized[0]:
            return not past
        held = layer.conv_states[0]
        return held.shape == (batch, mixer.channels, mixer.taps) and held.is_cpu and layer.get_seq_length() == past

    @classmethod
    def taking(cls, layer: Any, mixer: Recurrent, batch: int, dtype: torch.dtype) -> "RecurrentLayer":
        """The same layer, with its tensors copied to states."""
        if getattr(layer, "states", None):
            return layer
        layer.__class__, layer.mixer = cls, mixer
        if not layer.is_conv_states_initialized[0]:
            layer.lazy_initialization(conv_states=torch.empty(batch, mixer.channels, mixer.taps, dtype=dtype))
            if isinstance(mixer, GatedDelta):
                shape = batch, mixer.value_heads, mixer.key_dim, mixer.value_dim
                layer.lazy_initialization(recurrent_states=torch.empty(shape, dtype=torch.float32))
        empty = Recurrence.of_delta(mixer) if isinstance(mixer, GatedDelta) else Recurrence.of_conv(mixer)
        states = [empty.blank(int(layer.get_seq_length())) for _ in range(batch)]
        for row, state in enumerate(states):
            summary, inputs = layer._views(state)
            inputs.copy_(layer.conv_states[0][row, :, 1:].T)
            if isinstance(mixer, GatedDelta):
                padded = pad(layer.recurrent_states[0][row], (0, -mixer.value_dim % PANEL))
                summary.copy_(padded.unflatten(2, (-1, PANEL)).transpose(1, 2).flatten())
        layer.states = states
        return layer

    def rows_for(self, past: int, new_tokens: int) -> list[tuple[np.ndarray, ...]]:
        for state in self.states or ():
            state.prepare(past, new_tokens, 0)
        return [state.buffers for state in self.states or ()]

    def grow_to(self, length: int) -> None:
        for state in self.states or ():
            state.advance(length)
        self.cumulative_length_linear.fill_(length)
        self.has_previous_state[0] = True

    def leave_states(self) -> None:
        states, self.states = self.states or [], None
        for row, state in enumerate(states):
            (summary, inputs), mixer = self._views(state), self.mixer
            self.conv_states[0][row, :, 1:] = inputs.T
            if isinstance(mixer, GatedDelta):
                panels = summary.view(mixer.value_heads, -1, mixer.key_dim, PANEL)
                self.recurrent_states[0][row] = panels.transpose(1, 2).flatten(2)[..., : mixer.value_dim]

    def _views(self, state: Recurrence) -> tuple[Tensor, Tensor]:
        """Its summary, and the convolution's inputs `[taps - 1, channels]`."""
        summary, rows = map(torch.from_numpy, state.floats())
        return summary, rows[:, : self.mixer.channels]
