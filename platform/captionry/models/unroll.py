"""Runs an LSTM or GRU over padded sequences. All tensors, states included, are batch-first: [sequences, ...]."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The fraction of the sequences that remains after each time segment. A few long sequences cause most of the padding.
_REMAINING_FRACTIONS = (1 / 2, 1 / 8, 0)


def step_rnn(rnn: nn.RNNBase, inputs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the outputs [sequences, length, width] for `inputs` [sequences, length, input width], and the last state.

    A state holds the hidden (and cell) values, each [sequences, layers, width]. An empty state means zeros.
    """
    layer_first_state = tuple(tensor.transpose(0, 1).contiguous() for tensor in state)
    if isinstance(rnn, nn.LSTM):
        outputs, (hidden, cell) = rnn(inputs, layer_first_state if state else None)
        return outputs, [hidden.transpose(0, 1), cell.transpose(0, 1)]
    outputs, hidden = rnn(inputs, layer_first_state[0] if state else None)
    return outputs, [hidden.transpose(0, 1)]


def unroll(rnn: nn.RNNBase, inputs: Tensor, lengths: Tensor, state: list[Tensor]) -> Tensor:
    """Return the outputs of `step_rnn`, which are valid only up to each sequence's length in `lengths` [sequences].

    On a CPU, finished sequences leave the batch between segments. `PackedSequence` would bypass oneDNN's kernels.
    """
    if not inputs.is_cpu:
        return step_rnn(rnn, inputs, state)[0]
    sorted_lengths, order = lengths.sort(descending=True, stable=True)
    inputs = inputs.index_select(0, order)
    state = [tensor.index_select(0, order) for tensor in state]

    sequence_count = len(order)
    active_count = sequence_count
    start = 0
    segments = []
    for fraction in _REMAINING_FRACTIONS:
        remaining_count = int(fraction * sequence_count)
        stop = int(sorted_lengths[remaining_count]) if remaining_count else inputs.shape[1]
        if stop > start:
            active_state = [tensor[:active_count] for tensor in state]
            outputs, state = step_rnn(rnn, inputs[:active_count, start:stop], active_state)
            segments.append(functional.pad(outputs, (0, 0, 0, 0, 0, sequence_count - active_count)))
        start = stop
        active_count = remaining_count
    return torch.cat(segments, dim=1).index_select(0, order.argsort())
