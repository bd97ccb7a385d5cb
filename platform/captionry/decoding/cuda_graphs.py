"""Decoding on an NVIDIA GPU, where launching a step's hundred small kernels takes longer than running them.

The batch keeps its shape, and the host checks for completion only after each chunk of tokens. The second call with the
same strategy and shapes captures the chunks as CUDA graphs, which read the current weights on every replay.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from captionry.decoding.strategy import DecodeOutput, DecodeState, DecodingStrategy
from captionry.models.base import Context, Decoder
from captionry.utils.formatting import get_first_line

_CHUNK_LENGTH = 4
# A graph retains its memory. Few captions are longer than this, and few callers use more shapes.
_MAX_CAPTURED_LENGTH = 24
_MAX_CACHE_ENTRIES = 32

Replay = Callable[[], None]


class CudaGraphCapturer:
    """Captures graphs in one memory pool, so the outputs of one decoding call are valid only until the next."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` on the capture stream. CUDA libraries initialize a stream lazily, which cannot be captured."""
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            function()
        self._stream.synchronize()

    def capture_graph(self, function: Callable[[], DecodeState]) -> tuple[Replay, DecodeState]:
        """Capture `function`. Return the replay function, and the state that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # The error mode is thread-local because another thread may be copying the next batch to the device.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            return graph.replay, function()


class _CapturedGraphs:
    """Holds one graph per chunk, for one strategy and one set of input shapes."""

    def __init__(
        self,
        strategy: DecodingStrategy,
        decoder: Decoder,
        context: Context,
        strategy_inputs: list[Tensor],
        capturer: CudaGraphCapturer,
    ) -> None:
        context = [tensor.clone() for tensor in context]
        strategy_inputs = [tensor.clone() for tensor in strategy_inputs]
        self._static_inputs = [*context, *strategy_inputs]
        self._chunks: list[tuple[Replay, DecodeOutput, Tensor]] = []
        decode_chunk = functools.partial(_decode_chunk, strategy, decoder, context, strategy_inputs)
        capturer.warm_up(functools.partial(decode_chunk, None, 0))
        # The graphs must contain the casts of the weights, and the autocast cache must not retain their results.
        torch.clear_autocast_cache()
        try:
            state = None
            for start in range(0, min(strategy.max_length, _MAX_CAPTURED_LENGTH), _CHUNK_LENGTH):
                replay, state = capturer.capture_graph(functools.partial(decode_chunk, state, start))
                self._chunks.append((replay, state.output, state.is_done))
            self.last_state = state
        finally:
            torch.clear_autocast_cache()

    def replay_chunks(self, inputs: list[Tensor]) -> DecodeOutput | None:
        """Return the output for `inputs`, or None if decoding must continue from `last_state`."""
        for static_input, new_input in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(new_input)
        for replay, output, is_done in self._chunks:
            replay()
            if is_done.all():
                return output
        return None


class _GraphCache:
    """Holds the captured graphs of one decoder."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._capturer: CudaGraphCapturer | None = CudaGraphCapturer(device)  # None after a failed capture
        self._seen_keys: set[Hashable] = set()
        self._entries: dict[Hashable, _CapturedGraphs] = {}

    def get_or_capture(
        self, strategy: DecodingStrategy, decoder: Decoder, context: Context, strategy_inputs: list[Tensor]
    ) -> _CapturedGraphs | None:
        """Return the graphs for these arguments, capturing them on the second call. Return None if there are none."""
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in [*context, *strategy_inputs])
        addresses = tuple(parameter.data_ptr() for parameter in decoder.parameters())
        key = (strategy, shapes, addresses, decoder.training, torch.is_autocast_enabled(context[0].device.type))
        if self._capturer is None or key in self._entries or len(self._entries) >= _MAX_CACHE_ENTRIES:
            return self._entries.get(key)
        if key not in self._seen_keys:
            self._seen_keys.add(key)
            return None
        try:
            self._entries[key] = _CapturedGraphs(strategy, decoder, context, strategy_inputs, self._capturer)
        except RuntimeError as error:
            warnings.warn(f"Decoding without CUDA graphs, which is slower ({get_first_line(error)}).", stacklevel=1)
            self._capturer = None
        return self._entries.get(key)


_graph_caches: weakref.WeakKeyDictionary[Decoder, _GraphCache] = weakref.WeakKeyDictionary()


def decode_with_cuda_graphs(
    strategy: DecodingStrategy, decoder: Decoder, context: Context, strategy_inputs: list[Tensor]
) -> DecodeOutput:
    """Run `strategy` by replaying the captured chunks, if there are any, and the remaining chunks eagerly."""
    cache = _graph_caches.get(decoder)
    if cache is None:
        cache = _graph_caches.setdefault(decoder, _GraphCache(context[0].device))
    with cache.lock:
        state = None
        decoded_length = 0
        graphs = cache.get_or_capture(strategy, decoder, context, strategy_inputs)
        if graphs is not None:
            output = graphs.replay_chunks([*context, *strategy_inputs])
            if output is not None:
                return output.clone()
            state = graphs.last_state
            decoded_length = _MAX_CAPTURED_LENGTH
        for start in range(decoded_length, strategy.max_length, _CHUNK_LENGTH):
            state = _decode_chunk(strategy, decoder, context, strategy_inputs, state, start)
            if state.is_done.all():
                break
        assert state is not None
        return state.output.clone()


def _decode_chunk(
    strategy: DecodingStrategy,
    decoder: Decoder,
    context: Context,
    strategy_inputs: list[Tensor],
    state: DecodeState | None,
    start: int,
) -> DecodeState:
    """Decode up to `_CHUNK_LENGTH` tokens from position `start`. `state` is None for the first chunk."""
    if state is None:
        state = strategy.create_state(context, strategy_inputs)
    for position in range(start, min(start + _CHUNK_LENGTH, strategy.max_length)):
        state = strategy.decode_token(decoder, context, state, position)
    return state
