"""A small pre-norm Transformer decoder that cross-attends to the encoder's pooled vector and grid.

- An image's keys and values are computed once, and shared by all its captions and beams.
- In training, an image's captions are packed into one sequence, with a mask that limits each token to its prefix.
  All layers other than attention process only the rows that hold tokens.
- Position encodings are sinusoidal, so no weight depends on the length limit. Input and output embeddings are tied.
"""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.config.generators import TransformerSettings
from captionry.config.sections import MAX_CAPTION_LENGTH
from captionry.encoders.features import Features, FeatureShape
from captionry.models.base import BatchMetadata, Context, State, shift_tokens_right
from captionry.models.cpu_kernels import Dropout, Linear, apply_linear
from captionry.models.layers import CellDropout
from captionry.models.packed import PackedGenerator, get_owned_mask, get_packed_indices

_SLOT_MULTIPLE = 8
# Up to this many queries, the set-up cost of the CPU's bfloat16 kernels exceeds their gain over float32.
_MAX_FLOAT32_QUERIES = 8


class DecoderBlock(nn.Module):
    """Applies self-attention, cross-attention and a feed-forward network, each with a residual connection."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width = settings.width
        self.word_projection = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * width, bias=False))
        self.word_output = Linear(width, width, bias=False)
        self.image_query = nn.Sequential(nn.LayerNorm(width), Linear(width, width, bias=False))
        self.image_projection = Linear(width, 2 * width, bias=False)
        self.image_output = Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            Linear(width, 4 * width, bias=False),
            nn.ReLU(inplace=True),
            Linear(4 * width, width, bias=False),
        )
        self.dropout = Dropout(settings.dropout)

    def forward(
        self,
        hidden: Tensor,
        image_keys_values: Tensor,
        self_attention: Callable[[Tensor], Tensor],
        cross_attention: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Transform `hidden` [..., width]. The caller supplies both attentions, which depend on the token layout."""
        attended = self_attention(self.word_projection(hidden))
        hidden = hidden + self.dropout(self.word_output(attended))
        attended = cross_attention(self.image_query(hidden), image_keys_values)
        hidden = hidden + self.dropout(self.image_output(attended))
        return hidden + self.dropout(self.feed_forward(hidden))


class TransformerGenerator(PackedGenerator):
    """The context holds each layer's cross-attention keys and values, [images, 1 + cells, 2 * width]."""

    embedding_name = "embedding"
    sinusoids: Tensor  # [positions, width]

    def __init__(self, settings: TransformerSettings, shape: FeatureShape, vocabulary_size: int) -> None:
        super().__init__(settings, shape, vocabulary_size)
        self.width = settings.width
        self.head_count = settings.heads
        self.embedding_scale = math.sqrt(self.width)
        self.feature_dropout = Dropout(settings.feature_dropout)
        self.cell_dropout = CellDropout(settings.cell_dropout, shape.cells)
        self.pooled_projection = Linear(shape.pooled, self.width)
        self.grid_projection = Linear(shape.cell_width, self.width)
        # The position embedding of the pooled vector and the cells. Its attribute name is a key of the stored weights.
        self.places = nn.Parameter(torch.randn(1 + shape.cells, self.width) * 0.1)
        self.image_norm = nn.LayerNorm(self.width)
        self.embedding = nn.Parameter(torch.randn(vocabulary_size, self.width) * 0.5 / math.sqrt(self.width))
        self.dropout = Dropout(settings.dropout)
        self.blocks = nn.ModuleList(DecoderBlock(settings) for _ in range(settings.layers))
        self.output_norm = nn.LayerNorm(self.width)
        self.output_bias = nn.Parameter(torch.zeros(vocabulary_size))
        frequencies = 1000 ** -torch.linspace(0, 1, self.width // 2)
        angles = torch.arange(MAX_CAPTION_LENGTH)[:, None] * frequencies
        self.register_buffer("sinusoids", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)

    def encode_inputs(self, features: Features) -> Context:
        return self._build_context(features, self.places)

    def encode_training_inputs(self, features: Features, metadata: BatchMetadata) -> Context:
        """Encode only the cells that `cell_dropout` keeps, each with its original position embedding."""
        if not self.cell_dropout.is_enabled:
            return self.encode_inputs(features)
        cell_indices = self.cell_dropout(metadata.draws)
        position_indices = functional.pad(cell_indices + 1, (1, 0))  # index 0 is the pooled vector
        position_embedding = functional.embedding(position_indices, self.places)
        grid = features.grid.take_along_dim(cell_indices[..., None], 1)
        return self._build_context(Features(features.pooled, grid), position_embedding)

    def forward(self, context: Context, inputs: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        image_count, caption_count, length = inputs.shape
        is_owned = get_owned_mask(owners).flatten(1)
        # Attention uses one sequence of slots per image. `slots` [images, slots] indexes its flattened captions.
        slots = get_packed_indices(is_owned, _SLOT_MULTIPLE)
        # The other layers use one row per occupied slot. `rows` [rows] indexes the flattened slots.
        rows = get_packed_indices(is_owned.gather(1, slots).flatten())
        image_offsets = torch.arange(image_count, device=slots.device)[:, None] * caption_count * length
        flat_indices = (slots + image_offsets).flatten()[rows]
        attention_mask = _build_attention_mask(owners, slots)[:, None]

        def scatter_to_slots(packed: Tensor) -> Tensor:
            padded = packed.new_zeros(slots.numel(), packed.shape[1])
            return padded.index_copy_(0, rows, packed).view(*slots.shape, -1)

        def gather_rows(padded: Tensor) -> Tensor:
            return padded.flatten(0, 1).index_select(0, rows)

        def attend_to_words(projected: Tensor) -> Tensor:
            queries, keys_values = scatter_to_slots(projected).split([self.width, 2 * self.width], dim=-1)
            return gather_rows(self._attend(queries, keys_values, attention_mask))

        def attend_to_image(queries: Tensor, keys_values: Tensor) -> Tensor:
            return gather_rows(self._attend(scatter_to_slots(queries), keys_values))

        position_encoding = self.sinusoids.index_select(0, flat_indices % length)
        hidden = self._embed_tokens(inputs.flatten()[flat_indices], position_encoding)
        for block, image_keys_values in zip(self.blocks, context, strict=True):
            hidden = block(hidden, image_keys_values, attend_to_words, attend_to_image)
        return self._compute_logits(hidden), flat_indices

    def decode_step(self, context: Context, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """The state is the KV cache: each layer's keys and values, [images, captions, steps, 2 * width]."""
        position = state[0].shape[2] if state else 0
        next_state: State = []

        def attend_to_words(projected: Tensor) -> Tensor:
            layer_index = len(next_state)
            queries, keys_values = projected[:, :, None].split([self.width, 2 * self.width], dim=-1)
            if state:
                keys_values = torch.cat([state[layer_index], keys_values], dim=2)
            next_state.append(keys_values)
            return self._attend(queries.flatten(0, 1), keys_values.flatten(0, 1)).view(*tokens.shape, -1)

        hidden = self._embed_tokens(tokens, self.sinusoids[position])
        for block, image_keys_values in zip(self.blocks, context, strict=True):
            hidden = block(hidden, image_keys_values, attend_to_words, self._attend)
        return self._compute_logits(hidden), next_state

    def compute_attention_maps(self, context: Context, captions: Tensor) -> Tensor:
        """Average the cross-attention over layers and heads. A map omits the pooled vector, so its sum is below 1."""
        recorded_queries: list[Tensor] = []  # ordered by step, then by layer

        def record_queries(module: nn.Module, inputs: object, output: Tensor) -> None:
            recorded_queries.append(output)

        with contextlib.ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.get_submodule("image_query").register_forward_hook(record_queries))
            self._compute_logits_stepwise(context, shift_tokens_right(captions)[:, None])

        layer_maps = []
        for layer_index, image_keys_values in enumerate(context):
            queries = self._split_heads(torch.cat(recorded_queries[layer_index :: len(context)], 1))
            keys = self._split_heads(image_keys_values[..., : self.width])
            weights = (queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1)
            layer_maps.append(weights.mean(1))
        return torch.stack(layer_maps).mean(0)[..., 1:]

    def _build_context(self, features: Features, position_embedding: Tensor) -> Context:
        pooled = self.pooled_projection(self.feature_dropout(self.standardize(features.pooled, "pooled")))
        grid = self.grid_projection(self.feature_dropout(self.standardize(features.grid, "grid")))
        image_tokens = self.image_norm(torch.cat([pooled[:, None], grid], dim=1) + position_embedding)
        return [block.get_submodule("image_projection")(image_tokens) for block in self.blocks]

    def _split_heads(self, values: Tensor) -> Tensor:
        """Reshape [batch, tokens, width] to [batch, heads, tokens, width / heads]."""
        return values.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def _attend(self, queries: Tensor, keys_values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply multi-head attention of `queries` [batch, queries, width] to `keys_values` [batch, keys, 2 * width]."""
        is_cpu_bfloat16 = queries.is_cpu and queries.dtype == torch.bfloat16
        if is_cpu_bfloat16 and queries.shape[1] <= _MAX_FLOAT32_QUERIES:
            with torch.autocast("cpu", enabled=False):
                return self._attend(queries.float(), keys_values.float(), mask).bfloat16()
        keys, values = keys_values.chunk(2, dim=-1)
        queries = self._split_heads(queries)
        keys = self._split_heads(keys)
        values = self._split_heads(values)
        if is_cpu_bfloat16:  # at these sizes the fused kernel is 4 times slower
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
            if mask is not None:
                scores = scores + torch.where(mask, 0, -torch.inf).to(scores.dtype)
            attended = scores.softmax(-1) @ values
        else:
            attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        return attended.transpose(1, 2).flatten(2)

    def _embed_tokens(self, tokens: Tensor, position_encoding: Tensor) -> Tensor:
        return self.dropout(functional.embedding(tokens, self.embedding) * self.embedding_scale + position_encoding)

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return apply_linear(self.output_norm(hidden), self.embedding, self.output_bias)


def _build_attention_mask(owners: Tensor, slots: Tensor) -> Tensor:
    """Return the mask [images, query slots, key slots]: a slot attends to itself and to the slots of its prefix."""
    length = owners.shape[2]
    caption_indices = slots // length
    positions = slots % length
    # [images, captions, key slots]: whether the slot computes a position of the caption.
    is_in_caption = owners.take_along_dim(positions[:, None], dim=2) == caption_indices[:, None]
    is_causal = positions[:, None] <= positions[..., None]
    is_in_prefix = is_in_caption.take_along_dim(caption_indices[..., None], dim=1) & is_causal
    return is_in_prefix | torch.eye(slots.shape[1], dtype=torch.bool, device=slots.device)
