"""An LSTM or GRU generator, with the four image conditioning methods of Tanti, Gatt and Camilleri (2018).

- init-inject: the image is the initial state of every layer.
- pre-inject: the image is the first input. With an LSTM this is Show and Tell (Vinyals et al. 2015).
- par-inject: the image is concatenated to every word embedding.
- merge: the image bypasses the RNN. It is concatenated to the output, or added to it before one ReLU layer.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.config.generators import RecurrentSettings
from captionry.encoders.features import Features, FeatureShape
from captionry.models.base import Context, State
from captionry.models.cpu_kernels import Dropout, Linear
from captionry.models.packed import PackedGenerator, get_owned_mask, get_packed_indices
from captionry.models.unroll import step_rnn, unroll

# The image vector is scaled down to about this norm. Unscaled, each Adam step would change its projection too much.
_MAX_IMAGE_NORM = 4
_RETENTION_GATE_BIAS = 6
_OUTPUT_GATE_BIAS = 2
# The value of the input that flags the image step. It is large so that its weights, and their weight decay, are small.
_IMAGE_FLAG_VALUE = 4
# RNN outputs are small. Where they are the only input of the output layer, its weights would need epochs to compensate.
_OUTPUT_GAIN = 3


class RnnGenerator(PackedGenerator):
    """The context is the projected image [images, width], followed by the initial state if the image determines it."""

    def __init__(
        self, settings: RecurrentSettings, shape: FeatureShape, vocabulary_size: int, image_width: int | None = None
    ) -> None:
        """`image_width` is the width of the vectors passed to `build_context`. It defaults to `shape.pooled`."""
        super().__init__(settings, shape, vocabulary_size)
        width = settings.width
        embedding_width = settings.embedding_width
        self._conditioning = settings.image
        self._merge_method = settings.join if settings.image == "merge" else None
        self._has_initial_state = settings.image in ("init-inject", "pre-inject")
        self._state_length = 2 if settings.cell == "lstm" else 1

        self.dropout = Dropout(settings.dropout)
        projected_width = embedding_width if settings.image == "pre-inject" else width
        self.image_projection = Linear(image_width or shape.pooled, projected_width)
        self._image_scale = min(1, _MAX_IMAGE_NORM / self.image_projection.in_features**0.5)
        self.embedding = nn.Embedding(vocabulary_size, embedding_width)
        nn.init.normal_(self.embedding.weight, std=0.5)

        input_width = embedding_width
        if settings.image == "par-inject":
            input_width += width
        elif settings.image == "pre-inject":
            input_width += 1  # the image flag
        rnn_class = nn.LSTM if settings.cell == "lstm" else nn.GRU
        self.rnn = rnn_class(input_width, width, batch_first=True)
        self.upper = nn.ModuleList(rnn_class(width, width, batch_first=True) for _ in range(settings.layers - 1))
        if self._has_initial_state:
            self._initialize_retention_gates()

        self.mix = nn.Sequential(Linear(width, width), nn.ReLU()) if self._merge_method == "add" else nn.Identity()
        self.output = Linear(2 * width if self._merge_method == "concatenate" else width, vocabulary_size)

    def train(self, mode: bool = True) -> Self:
        """Keep the RNN layers in training mode: SCST backpropagates in evaluation mode, which cuDNN rejects."""
        super().train(mode)
        self.rnn.train()
        self.upper.train()
        return self

    def encode_inputs(self, features: Features) -> Context:
        return self.build_context(self.standardize(features.pooled, "pooled"))

    def build_context(self, image_vectors: Tensor) -> Context:
        """Return the context for standardized `image_vectors` [images, image_width]."""
        image = self.image_projection(self.dropout(image_vectors * self._image_scale)).float()
        if self._conditioning == "pre-inject":
            flagged_image = functional.pad(image, (0, 1), value=_IMAGE_FLAG_VALUE)
            _, state = self._run_layers(flagged_image[:, None], [])
            return [image] + [tensor.float() for tensor in state]
        if self._conditioning == "init-inject":
            hidden = image.tanh()[:, None].repeat(1, 1 + len(self.upper), 1)
            return [image] + [hidden] * self._state_length
        return [image]

    def forward(self, context: Context, inputs: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        rnn_inputs, state = self._prepare_rnn_inputs(context, [], inputs)
        outputs, _ = self._run_layers(rnn_inputs, state, lengths=(owners >= 0).sum(-1).flatten())
        flat_indices = get_packed_indices(get_owned_mask(owners).flatten())
        image = context[0].index_select(0, flat_indices // inputs[0].numel())
        packed_outputs = outputs.flatten(0, 1).index_select(0, flat_indices)
        return self._compute_logits(packed_outputs, image), flat_indices

    def decode_step(self, context: Context, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """The state holds the RNN's hidden (and cell) values, each [images, captions, layers, width]."""
        rnn_inputs, state = self._prepare_rnn_inputs(context, state, tokens[..., None])
        outputs, state = self._run_layers(rnn_inputs, state)
        image = context[0][:, None].expand(*tokens.shape, -1)
        logits = self._compute_logits(outputs.view(*tokens.shape, -1), image)
        return logits, [tensor.unflatten(0, tokens.shape) for tensor in state]

    def _prepare_rnn_inputs(self, context: Context, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Return the inputs for `tokens` [images, captions, length] and the state, with the first two axes merged."""
        inputs = self.dropout(self.embedding(tokens))
        if self._conditioning == "par-inject":
            inputs = torch.cat([inputs, context[0][:, None, None].expand(*tokens.shape, -1)], dim=-1)
        elif self._conditioning == "pre-inject":
            inputs = functional.pad(inputs, (0, 1))  # the image flag is 0 for words
        if not state and self._has_initial_state:
            initial_state = context[1 : 1 + self._state_length]
            state = [tensor[:, None].expand(*tokens.shape[:2], -1, -1) for tensor in initial_state]
        return inputs.flatten(0, 1), [tensor.flatten(0, 1) for tensor in state]

    def _run_layers(self, hidden: Tensor, state: State, lengths: Tensor | None = None) -> tuple[Tensor, State]:
        """Apply every layer by `step_rnn`, or by `unroll` if there are `lengths`; the returned state is then empty.

        Upper layers have residual connections, without which two layers learn far more slowly than one.
        """
        layer_states = []
        for index, layer in enumerate([self.rnn, *self.upper]):
            assert isinstance(layer, nn.RNNBase)
            is_upper = index > 0
            layer_inputs = self.dropout(hidden) if is_upper else hidden
            layer_state = [tensor[:, index, None] for tensor in state]
            if lengths is None:
                outputs, layer_state = step_rnn(layer, layer_inputs, layer_state)
                layer_states.append(layer_state)
            else:
                outputs = unroll(layer, layer_inputs, lengths, layer_state)
            hidden = hidden + outputs if is_upper else outputs
        return hidden, [torch.cat(tensors, dim=1) for tensors in zip(*layer_states, strict=True)]

    @torch.no_grad()
    def _initialize_retention_gates(self) -> None:
        """Bias the gates of half of the first layer's units to retain their state, which encodes the image.

        Otherwise the image decays within a few tokens, and learning to retain it takes most of a run. With pre-inject,
        the image flag inverts these biases, so that the units do store the image.
        """
        width = self.rnn.hidden_size
        biases = self.rnn.get_parameter("bias_ih_l0").view(-1, width)[:, : width // 2]
        # An LSTM's gates are input, forget, cell and output. A GRU's are reset, update and new.
        is_lstm = isinstance(self.rnn, nn.LSTM)
        gate_signs = torch.tensor([-1, 1, 0, 0] if is_lstm else [0, 1, 0])
        retention_biases = _RETENTION_GATE_BIAS * gate_signs[:, None]
        biases += retention_biases
        if is_lstm:
            biases[3] += _OUTPUT_GATE_BIAS
        if self._conditioning == "pre-inject":
            flag_weights = self.rnn.get_parameter("weight_ih_l0")[:, -1].view(-1, width).zero_()
            flag_weights[:, : width // 2] = -2 * retention_biases / _IMAGE_FLAG_VALUE

    def _compute_logits(self, outputs: Tensor, image: Tensor) -> Tensor:
        """Map the RNN's `outputs` and the projected `image`, both [..., width], to logits [..., vocabulary]."""
        if self._merge_method == "add":
            hidden = outputs + image
        elif self._merge_method == "concatenate":
            hidden = torch.cat([outputs, image], dim=-1)
        else:
            hidden = outputs * _OUTPUT_GAIN
        return self.output(self.dropout(self.mix(hidden)))
