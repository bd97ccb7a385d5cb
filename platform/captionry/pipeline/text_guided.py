"""The pipeline of the text-guided generator: the attribute phase, then two stages that build the guidance index.

The `sentences` stage encodes the training captions. The `index` stage describes each training image with the attribute
head, and selects its guidance captions. The workers divide both stages among themselves.
"""

import time
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from captionry.config.generators import TextGuidedSettings
from captionry.encoders.text_encoder import TextEncoder
from captionry.models import Generator
from captionry.models.text_guided.generator import TextGuidedGenerator, build_guidance_index
from captionry.models.text_guided.index import MAX_INDEXED_CAPTIONS_PER_IMAGE, AttributeHead, GuidanceIndex
from captionry.pipeline.context import PhaseContext
from captionry.pipeline.phase_builder import PhaseBuilder, StageInputs
from captionry.text.vocabulary import PAD, mask_end_token
from captionry.training.objectives.attributes import AttributeObjective
from captionry.training.objectives.base import Objective, TrainingContext
from captionry.training.sampler import iterate_eval_batches
from captionry.training.stage import Stage, Weights
from captionry.utils.events import ProgressEvent

_VOTED_GUIDANCE_MARKER = "voted-guidance"  # in the keys of predictions by an index without captions
_SELECTION_TASK = "Finding guidance captions"


class AttributePhaseBuilder(PhaseBuilder):
    init_unsupported_reason = "it is text-guided, so its weights depend on its training captions"

    @property
    def _generator_settings(self) -> TextGuidedSettings:
        return cast(TextGuidedSettings, self.recipe.generator)

    @property
    def _omits_training_captions(self) -> bool:
        """Only reranking reads the training captions, so other bundles do not store them."""
        return not self.recipe.decoding.rerank

    def resolve_resources(self) -> TextEncoder:
        return TextEncoder.resolve(self._generator_settings.sentence_encoder, None, "generator.sentence_encoder")

    def plan_stage(self, inputs: StageInputs) -> Stage:
        attribute_count = self._generator_settings.attributes
        return Stage.from_inputs(inputs.store, self.name, inputs.data_inputs, attribute_count, self.recipe.attributes)

    def plan_auxiliary_stages(self, inputs: StageInputs, stage: Stage) -> dict[str, Stage]:
        settings = self._generator_settings
        encoding = (inputs.resources.checksum, settings.sentence_width)
        sizes = (settings.neighbours, settings.consensus, settings.guidance_captions)
        sentences = Stage.from_inputs(inputs.store, "sentences", inputs.train_fingerprint, inputs.text_fields, encoding)
        index = Stage.from_inputs(inputs.store, "index", stage.key, sentences.key, sizes)
        return {"sentences": sentences, "index": index}

    def build_objective(self, context: PhaseContext) -> Objective:
        plan = context.plan
        settings = self.recipe.attributes
        head = context.create_model(AttributeHead, plan.shape, self._generator_settings.attributes, settings.dropout)
        return AttributeObjective(head.to(context.device), plan.vocabulary, settings, context.training_context)

    def initialize_generator(self, generator: Generator, context: PhaseContext) -> None:
        self._run_sentences_stage(context)
        self._run_index_stage(context)
        cast(TextGuidedGenerator, generator).guide.load_state_dict(
            context.plan.auxiliary_stages["index"].load_weights()
        )

    def prepare_for_inference(self, generator: Generator) -> None:
        if self._omits_training_captions:
            cast(TextGuidedGenerator, generator).guide.remove_captions()

    def list_prediction_key_inputs(self) -> list[Any]:
        return [_VOTED_GUIDANCE_MARKER] if self._omits_training_captions else []

    def _run_sentences_stage(self, context: PhaseContext) -> None:
        stage = context.plan.auxiliary_stages["sentences"]
        if context.is_stage_done(stage):
            return
        start_time = time.monotonic()
        encoder = context.plan.text_resources.phase_resources[self.name]
        embeddings = _encode_sentences(encoder, self._generator_settings.sentence_width, context)
        context.finish_stage(stage, {"seconds": time.monotonic() - start_time}, {"sentences": embeddings})

    def _run_index_stage(self, context: PhaseContext) -> None:
        plan = context.plan
        stage = plan.auxiliary_stages["index"]
        if context.is_stage_done(stage):
            return
        guide = build_guidance_index(self._generator_settings, plan.shape).to(context.device)
        guide.head.load_state_dict(plan.phases[self.name].load_weights())
        start_time = time.monotonic()
        state = _build_index_state(guide, plan.auxiliary_stages["sentences"].load_weights()["sentences"], context)
        context.finish_stage(stage, {"seconds": time.monotonic() - start_time}, state)


def _encode_sentences(encoder: TextEncoder, width: int, context: PhaseContext) -> Tensor:
    """Return the embeddings of the indexed captions after PCA, with unit RMS: [images * captions, width]."""
    dist_context = context.dist_context
    token_ids = _collect_indexed_captions(context.training_context).flatten(0, 1)
    is_present = token_ids[:, 0] != PAD
    vocabulary = context.training_context.train.captions.words
    texts = [vocabulary.to_text(row) for row in token_ids[is_present].tolist()]
    local_texts = texts[dist_context.get_local_slice(len(texts))]
    local_embeddings = encoder.encode(local_texts, context.device, context.progress)
    embeddings = torch.cat(dist_context.all_gather_list([local_embeddings]))

    embeddings -= embeddings.mean(0)
    principal_axes = torch.linalg.eigh(embeddings.T @ embeddings).eigenvectors.flip(1)[:, :width]
    projected = functional.pad(embeddings @ principal_axes, (0, width - principal_axes.shape[1]))
    root_mean_square = projected.square().mean().sqrt().clamp(min=1e-6)
    normalized = torch.zeros(len(token_ids), width, dtype=torch.float16)
    normalized[is_present] = (projected / root_mean_square).half()
    return normalized


def _build_index_state(guide: GuidanceIndex, sentence_embeddings: Tensor, context: PhaseContext) -> Weights:
    """Return the complete state dict of `guide`, whose attribute head is already trained."""
    local_descriptions = []
    for _, features in iterate_eval_batches(context.training_context.train.features, context.dist_context):
        keys, signatures = guide.compute_descriptors(features)
        local_descriptions.append((keys.half().cpu(), signatures.half().cpu()))
    descriptions = context.dist_context.all_gather_list(local_descriptions)
    buffers = {
        "keys": torch.cat([keys for keys, _ in descriptions]),
        "sketches": torch.cat([signatures for _, signatures in descriptions]),
        "captions": _collect_indexed_captions(context.training_context),
        "sentences": sentence_embeddings,
    }
    guide.load_state_dict(guide.state_dict() | buffers)
    buffers["known"] = _select_guidance_ids(guide, context)
    return {name: tensor.cpu() for name, tensor in guide.state_dict().items()} | buffers


def _select_guidance_ids(guide: GuidanceIndex, context: PhaseContext) -> Tensor:
    """Return the indices of the guidance captions of each training image, [images, guidance_captions]."""
    dist_context = context.dist_context
    train_features = context.training_context.train.features
    image_count = len(train_features)
    local_ids: list[Tensor] = []
    local_count = 0
    for _, features in iterate_eval_batches(train_features, dist_context):
        estimated_count = min(local_count * dist_context.world_size, image_count - 1)
        context.progress(ProgressEvent(_SELECTION_TASK, estimated_count, image_count))
        local_ids.append(guide.select_guidance(guide.find_neighbours(features)).cpu())
        local_count += len(local_ids[-1])
    guidance_ids = torch.cat(dist_context.all_gather_list(local_ids))
    context.progress(ProgressEvent(_SELECTION_TASK, image_count, image_count))
    return guidance_ids


def _collect_indexed_captions(training_context: TrainingContext) -> Tensor:
    """Return the first captions of each training image, without end tokens: [images, captions, length]."""
    batches = [
        mask_end_token(batch[:, :MAX_INDEXED_CAPTIONS_PER_IMAGE]).int()
        for batch in training_context.train.captions.iterate_batches(training_context.max_length)
    ]
    caption_count, length = np.max([batch.shape[1:] for batch in batches], axis=0)
    padded_batches = [
        functional.pad(batch, (0, length - batch.shape[2], 0, caption_count - batch.shape[1]), value=PAD)
        for batch in batches
    ]
    return torch.cat(padded_batches)
