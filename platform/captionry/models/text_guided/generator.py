"""Text-guided attention (Mun, Cho and Han 2017).

A guidance caption, retrieved from the training captions, determines one attention map over the grid. The weighted mean
of the cells conditions an RNN, by default concatenated with the pooled vector. The paper omits the pooled vector, but
it fine-tunes its encoder; the last feature map of a frozen encoder is much less informative.
"""

import torch
from torch import Tensor

from captionry.config.generators import TextGuidedSettings
from captionry.encoders.features import Features, FeatureShape
from captionry.models.base import BatchMetadata, Context, RerankCandidates
from captionry.models.cpu_kernels import Linear
from captionry.models.rnn import RnnGenerator
from captionry.models.text_guided.index import GuidanceIndex
from captionry.text.vocabulary import mask_end_token


class TextGuidedGenerator(RnnGenerator):
    """The context is that of `RnnGenerator`, followed by the log of the attention weights, [images, cells]."""

    def __init__(self, settings: TextGuidedSettings, shape: FeatureShape, vocabulary_size: int) -> None:
        image_width = shape.cell_width + (shape.pooled if settings.with_pooled else 0)
        super().__init__(settings, shape, vocabulary_size, image_width)
        self._entropy_weight = settings.entropy_weight
        self._with_pooled = settings.with_pooled
        self.guide = build_guidance_index(settings, shape)
        self.cell_projection = Linear(shape.cell_width, settings.width)
        self.sentence_projection = Linear(settings.sentence_width, settings.width, bias=False)
        self.relevance = Linear(settings.width, 1, bias=False)

    @property
    def bundle_format_version(self) -> int:
        return 1 if self.guide.has_captions else 2

    def encode_inputs(self, features: Features) -> Context:
        """Encode each image with its top-ranked guidance caption."""
        guidance_ids = self.guide.select_guidance(self.guide.find_neighbours(features))
        return self._encode_with_guidance(features, guidance_ids[:, 0])

    def encode_training_inputs(self, features: Features, metadata: BatchMetadata) -> Context:
        """Encode each image with one of its precomputed guidance captions, selected by `metadata.draws`."""
        guidance_ids = self.guide.known
        ranks = (metadata.draws * guidance_ids.shape[1]).long()
        return self._encode_with_guidance(features, guidance_ids[metadata.images, ranks])

    def require_reranking(self) -> None:
        self.guide.require_captions()

    def get_rerank_candidates(self, features: Features) -> RerankCandidates:
        """Return one context per guidance caption. Captions are scored by consensus with the neighbours' captions."""
        neighbours = self.guide.find_neighbours(features)
        guidance_ids = self.guide.select_guidance(neighbours)
        contexts = [self._encode_with_guidance(features, caption_ids) for caption_ids in guidance_ids.T]

        def score_captions(captions: Tensor) -> Tensor:
            return self.guide.compute_consensus(neighbours, mask_end_token(captions))

        return RerankCandidates(contexts, score_captions)

    def compute_auxiliary_loss(self, context: Context) -> Tensor:
        """Return the weighted negative entropy of the attention, [images]."""
        log_attention = context[-1]
        return self._entropy_weight * (log_attention.exp() * log_attention).sum(-1)

    def compute_attention_maps(self, context: Context, captions: Tensor) -> Tensor:
        return context[-1].exp()[:, None]

    def _encode_with_guidance(self, features: Features, caption_ids: Tensor) -> Context:
        """Return the context under one guidance caption per image, `caption_ids` [images]."""
        cells = self.standardize(features.grid, "grid")
        sentence = self.sentence_projection(self.guide.get_sentence_vectors(caption_ids))
        scores = self.relevance((self.cell_projection(cells) + sentence[:, None]).tanh())
        log_attention = scores[..., 0].float().log_softmax(-1)
        image_vectors = (log_attention.exp()[..., None] * cells).sum(1)
        if self._with_pooled:
            pooled = self.standardize(features.pooled, "pooled")
            scale = (pooled.shape[1] / image_vectors.shape[1]) ** 0.5  # gives both vectors a similar norm
            image_vectors = torch.cat([image_vectors * scale, pooled], dim=1)
        return [*self.build_context(image_vectors), log_attention]


def build_guidance_index(settings: TextGuidedSettings, shape: FeatureShape) -> GuidanceIndex:
    """Return an empty index. `load_state_dict` fills it."""
    return GuidanceIndex(
        shape,
        attribute_count=settings.attributes,
        neighbour_count=settings.neighbours,
        consensus_size=settings.consensus,
        guidance_count=settings.guidance_captions,
    )
