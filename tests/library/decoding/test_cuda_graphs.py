"""Tests decoding from captured graphs: CUDA graphs on a GPU, and an emulation of their constraints on a CPU."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from captionry.decoding import cuda_graphs
from captionry.decoding.beam import BeamSearch
from captionry.decoding.cuda_graphs import decode_with_cuda_graphs
from captionry.decoding.sampling import Sampling
from captionry.decoding.strategy import decode_eagerly
from captionry.models import GENERATORS
from captionry.text.vocabulary import END, PAD
from support.factories import CPU, NEEDS_GPU, build_random_features, build_toy_generator

pytestmark = pytest.mark.filterwarnings("error:Decoding without CUDA graphs")

MAX_LENGTH = 30
VOCABULARY_SIZE = 12
SAMPLING = Sampling(MAX_LENGTH, include_greedy=True, temperature=0.9)
BEAM_SEARCH = BeamSearch(MAX_LENGTH, beam_size=3, length_penalty=0.7, hypothesis_count=2)
HOST_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "_unique2")


class EmulatedGraph(TorchDispatchMode):
    """Records operators, and rejects host synchronization. A replay writes each result into its original tensor."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        is_mask_indexing = name == "index" and any(index.dtype == torch.bool for index in tree_leaves(args[1]))
        if name in HOST_OPERATIONS or is_mask_indexing:
            raise RuntimeError(f"{name} synchronizes with the host")
        results = function(*args, **kwargs)
        if not function.is_view:
            self.calls.append((function, args, kwargs, results))
        return results

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, static_results in self.calls:
                results = function(*args, **kwargs)
                for static_result, result in zip(tree_leaves(static_results), tree_leaves(results), strict=True):
                    if isinstance(static_result, torch.Tensor):
                        static_result.copy_(result)


class EmulatedGraphCapturer:
    def __init__(self, device):
        pass

    def warm_up(self, function):
        function()

    def capture_graph(self, function):
        with EmulatedGraph() as graph:
            return graph.replay, function()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cuda_graphs, "CudaGraphCapturer", EmulatedGraphCapturer)
    with torch.no_grad():
        yield torch.device(request.param)


def build_eval_generator(kind, device):
    return build_toy_generator(kind, VOCABULARY_SIZE).eval().to(device)


def build_decoding_inputs(generator, device, seed):
    """Return the context and the strategy inputs for four images."""
    context = generator.encode_inputs(build_random_features(4, seed=seed).to(device))
    draws = torch.rand(4, 2, MAX_LENGTH).to(device)
    return context, [draws]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("strategy", [SAMPLING, BEAM_SEARCH], ids=["sampling", "beam"])
@pytest.mark.parametrize("kind", GENERATORS)
def test_replay_matches_eager_decoding_with_new_inputs_and_weights(device, kind, strategy, dtype):
    is_cpu_bfloat16 = dtype == torch.bfloat16 and device.type == "cpu"
    if kind != "transformer" and is_cpu_bfloat16 and not torch.cpu._is_avx512_supported():
        pytest.skip("oneDNN has no bfloat16 LSTM for this CPU")
    generator = build_eval_generator(kind, device)
    (output_bias,) = (parameter for parameter in generator.parameters() if parameter.shape == (VOCABULARY_SIZE,))
    decode_step = generator.decode_step
    step_count = 0

    def count_and_decode_step(*arguments):
        nonlocal step_count
        step_count += 1
        return decode_step(*arguments)

    generator.decode_step = count_and_decode_step
    outputs = []
    expected_outputs = []
    step_counts = []
    for seed, end_bias in enumerate([2, 2, 4, 2, -20, 4]):
        for parameter in generator.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        output_bias[END] = end_bias
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            context, strategy_inputs = build_decoding_inputs(generator, device, seed)
            expected_outputs.append(decode_eagerly(strategy, generator, context, strategy_inputs))
            step_count = 0
            outputs.append(decode_with_cuda_graphs(strategy, generator, context, strategy_inputs))
            step_counts.append(step_count)

    # The comparison follows the loop, to detect a replay that overwrites an earlier output.
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert torch.equal(output.captions, expected.captions)
        torch.testing.assert_close(output.log_probabilities, expected.log_probabilities)
    assert (outputs[4].captions != PAD).all()
    assert step_counts[2:] == [0, 0, MAX_LENGTH - 24, 0]  # only tokens beyond the captured 24 call `decode_step`


def test_failed_capture_falls_back_to_eager_decoding(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "CudaGraphCapturer", EmulatedGraphCapturer)
    generator = build_eval_generator("transformer", CPU).requires_grad_(False)
    decode_step = generator.decode_step

    def decode_step_with_host_read(context, state, tokens):
        tokens.min().item()
        return decode_step(context, state, tokens)

    generator.decode_step = decode_step_with_host_read
    arguments = (SAMPLING, generator, *build_decoding_inputs(generator, CPU, 0))
    expected = decode_with_cuda_graphs(*arguments).captions
    with pytest.warns(UserWarning, match="without CUDA graphs.*synchronizes with the host"):
        assert torch.equal(decode_with_cuda_graphs(*arguments).captions, expected)
    assert torch.equal(decode_with_cuda_graphs(*arguments).captions, expected)


def test_graph_cache_is_released_with_its_generator(device):
    gc.collect()
    initial_count = len(cuda_graphs._graph_caches)
    generator = build_eval_generator("transformer", device)
    for seed in range(3):
        decode_with_cuda_graphs(BEAM_SEARCH, generator, *build_decoding_inputs(generator, device, seed))
    assert len(cuda_graphs._graph_caches) == initial_count + 1
    del generator
    gc.collect()
    assert len(cuda_graphs._graph_caches) == initial_count
