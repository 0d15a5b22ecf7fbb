"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, unrolled over time. Their fused kernels hide each time step's gradient.

Each weight is then that of a linear map, used once for each time step. So it has one product of factors for the whole
sequence, as a transformer's has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core.rules import Contributions, Use, Weight, linear, value_of
from privacy.core.sample_index import SampleAxis

State = Sequence[Tensor]  # h, and for an LSTM c
Cell = Callable[[Tensor, Tensor, State], State]
Tap = Callable[[Tensor, Use], Tensor]  # marks a tensor, so that its gradient goes to the use


def _lstm(gates: Tensor, _: Tensor, state: State) -> State:
    admit, keep, new, emit = gates.chunk(4, -1)
    memory = torch.addcmul(keep.sigmoid() * state[1], admit.sigmoid(), new.contiguous().tanh())
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_state: Tensor, from_input: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (state_gates, state_new), (input_gates, input_new) = from_state.split(sizes, -1), from_input.split(sizes, -1)
    reset, keep = (state_gates + input_gates).sigmoid().chunk(2, -1)
    new = torch.addcmul(input_new, reset, state_new).tanh()
    return [torch.addcmul(new, keep, state[0] - new)]


# A GRU gets its state's and its input's linear maps apart. The others get their sum first.
_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda gates, *_: [gates.tanh()],
    "rnn_relu": lambda gates, *_: [gates.relu()],
}
LAYERS: dict[Callable[..., Any], Cell] = {getattr(torch, name): cell for name, cell in _CELLS.items()}


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = hx if cell is _lstm else [hx]
    # A first state of zeros has rows for each record, which adding an empty sum of the input makes known to a tracer.
    hidden = state[0] if state[0].requires_grad else state[0] + input[..., :0].sum(-1, keepdim=True)
    from_input, from_state = F.linear(input, w_ih, b_ih), F.linear(hidden, w_hh, b_hh)
    state = cell(from_state if cell is _gru else from_state + from_input, from_input, state)
    return tuple(state) if cell is _lstm else state[0]


OPENED_CELLS = {getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()}


@dataclass(frozen=True)
class Recurrence:
    """One call of a function in `LAYERS`. Trainable tensors are wrapped in a `Weight`."""

    cell: Cell
    inputs: Tensor
    initial: Sequence[Any]  # h, and for an LSTM c, each [layers × directions, batch, width]
    weights: Sequence[Sequence[Any]]  # for each layer and direction: of the input, of the state, and any biases
    dropout: float
    directions: int
    time_dim: int
    batch_sizes: list[int] | None  # of a packed sequence

    @classmethod
    def of(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> "Recurrence | None":
        """None for a case that this doesn't cover, such as an LSTM with projections."""
        if kwargs or len(args) != 9 or isinstance(args[0], Weight):
            return None
        is_packed = not isinstance(args[3], bool)
        hx, flat, has_biases, layers, dropout, trains, is_bidirectional = args[1 + is_packed : 8 + is_packed]
        each, directions = 4 if has_biases else 2, 1 + is_bidirectional
        if len(flat) != each * layers * directions or not args[0].numel():
            return None
        weights = [flat[start : start + each] for start in range(0, len(flat), each)]
        layout = (0, args[1].tolist()) if is_packed else (int(args[8]), None)
        cell = LAYERS[func]
        return cls(cell, args[0], hx if cell is _lstm else [hx], weights, dropout * trains, directions, *layout)

    def run(self, tap: Tap) -> tuple[Tensor, ...]:
        """What the fused function returns: the last layer's outputs, and the final states."""
        initial = [
            tap(value_of(one), Use(one.receive_broadcast)) if isinstance(one, Weight) else one for one in self.initial
        ]
        inputs, finals = self.inputs, []
        for first in range(0, len(self.weights), self.directions):
            inputs, outputs = F.dropout(inputs, self.dropout) if first and self.dropout else inputs, []
            for at in range(first, first + self.directions):
                output, final = self._direction(inputs, [one[at] for one in initial], self.weights[at], at > first, tap)
                outputs.append(output)
                finals.append(final)
            inputs = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        return inputs, *map(torch.stack, zip(*finals, strict=True))

    def _direction(
        self, inputs: Tensor, initial: State, weights: Sequence[Any], is_reversed: bool, tap: Tap
    ) -> tuple[Tensor, State]:
        w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
        order, earlier = -1 if is_reversed else 1, list[Tensor]()  # each time step's h, from before that step

        def tapped(tensor: Tensor, use: Use | None, *operands: Any) -> Tensor:
            return tap(tensor, use) if use and any(isinstance(one, Weight) for one in operands) else tensor

        def contribute(gradient: Tensor, rows: SampleAxis) -> Contributions:
            use = linear(states := self._joined(earlier[::order]), w_hh, b_hh)
            return use.contribute(gradient, rows, states) if use else iter(())

        is_apart, bias = self.cell is _gru, value_of(b_hh)
        biases = value_of(b_ih) if is_apart or bias is None else value_of(b_ih) + bias
        from_inputs = F.linear(inputs, value_of(w_ih), biases)
        offset = from_inputs = tapped(from_inputs, linear(inputs, w_ih, b_ih), w_ih, b_ih)
        if is_apart:
            offset = (from_inputs.new_zeros(()) if bias is None else bias).expand_as(from_inputs)
        # The state's linear map is added to `offset`, so the gradient of that is that of its output.
        offsets = self._by_time(tapped(offset, Use(contribute, fixed=[-1]), w_hh, b_hh))[::order]
        given, weight = self._by_time(from_inputs)[::order] if is_apart else offsets, value_of(w_hh).T
        state: State = [one[: len(offsets[0])] for one in initial]
        outputs, ended = [], list[State]()
        for offset, from_input in zip(offsets, given, strict=True):
            if (size := len(offset)) < (known := len(state[0])):  # packed sequences are sorted, longest first
                ended.append([one[size:] for one in state])
                state = [one[:size] for one in state]
            elif size > known:
                state = [torch.cat([one, first[known:size]]) for one, first in zip(state, initial, strict=True)]
            earlier.append(state[0].detach())
            state = self.cell(torch.addmm(offset, state[0], weight), from_input, state)
            outputs.append(state[0])
        return self._joined(outputs[::order]), [*map(torch.cat, zip(state, *ended[::-1], strict=True))]

    def _by_time(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split(self.batch_sizes) if self.batch_sizes else tensor.unbind(self.time_dim)

    def _joined(self, steps: list[Tensor]) -> Tensor:
        return torch.cat(steps) if self.batch_sizes else torch.stack(steps, self.time_dim)
