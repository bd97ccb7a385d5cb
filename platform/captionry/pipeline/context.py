"""The services that a worker provides to phase builders."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from captionry.models import Generator, build_generator
from captionry.models.layers import FeatureModel
from captionry.pipeline.plan import TrainingPlan
from captionry.training.distributed import DistributedContext
from captionry.training.objectives.base import TrainingContext
from captionry.training.stage import Stage, Weights
from captionry.training.validation import CiderValidation
from captionry.utils.devices import select_compute_dtype
from captionry.utils.events import Progress

_MAX_STATISTICS_IMAGES = 1024  # the sample from which the mean and variance of the features are estimated


class PhaseContext:
    """The state that all phases of one plan share on one worker."""

    def __init__(self, plan: TrainingPlan, dist_context: DistributedContext, progress: Progress) -> None:
        self.plan = plan
        self.dist_context = dist_context
        self.device = dist_context.device
        self.progress = progress
        dtype = select_compute_dtype(plan.recipe.precision, self.device, for_training=True)
        self.training_context = TrainingContext(
            plan.splits["train"], plan.splits["val"], plan.recipe.text.max_length, dist_context, dtype
        )

    @functools.cached_property
    def cider_validation(self) -> CiderValidation:
        """The validation of every phase that trains the generator, so that their scores are comparable."""
        return CiderValidation(self.training_context, self.plan.recipe.decoding, self.plan.uses_training_frequencies)

    def create_model[Module: FeatureModel](self, factory: Callable[..., Module], *arguments: Any) -> Module:
        """Call `factory` with the recipe's seed, and fit the feature statistics. All workers get the same CPU model."""
        seed = self.plan.recipe.seed
        torch.manual_seed(seed)
        model = factory(*arguments)
        features = self.training_context.train.features
        sample_indices = np.random.default_rng(seed).permutation(len(features))[:_MAX_STATISTICS_IMAGES]
        model.standardize.fit(features.read(sample_indices))
        return model

    def load_input_generator(self, phase: str) -> Generator:
        """Return the best generator of the last phase before `phase` that trains one, or else an untrained one."""
        previous_phase = self.plan.get_previous_generator_phase(phase)
        generator = self.plan.load_generator(previous_phase) if previous_phase else self._create_generator()
        glove = self.plan.text_resources.lexicon.glove
        if glove and self.plan.recipe.text.freeze_glove:
            generator.frozen_rows[generator.embedding_name] = torch.from_numpy(glove.ids)
        return generator.to(self.device)

    def is_stage_done(self, stage: Stage) -> bool:
        """Return the main process's view of `stage`. All workers must call this method."""
        return self.dist_context.broadcast_from_main(stage.is_done)

    def finish_stage(self, stage: Stage, result: dict[str, Any], weights: Weights | None = None) -> None:
        """Write `stage` from the main process. All workers must call this method."""
        if self.dist_context.is_main_process:
            stage.finish(result, weights)
        self.dist_context.barrier()

    def _create_generator(self) -> Generator:
        plan = self.plan
        resources = plan.text_resources
        generator = self.create_model(build_generator, plan.recipe.generator, plan.shape, len(plan.vocabulary))
        if resources.lexicon.glove:
            generator.load_word_vectors(resources.lexicon.glove)
        if resources.initial_checkpoint:
            resources.initial_checkpoint.load_weights_into(generator, plan.vocabulary)
        for builder in plan.builders.values():
            builder.initialize_generator(generator, self)
        return generator
