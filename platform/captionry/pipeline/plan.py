"""The stages that a recipe requires for a data set, and their cache keys."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from captionry.bundle import Bundle
from captionry.config.sections import DecodingSettings, PhaseSettings
from captionry.data import Dataset, ExampleTable, Split
from captionry.data.training_images import TrainingImages
from captionry.decoding import GREEDY
from captionry.encoders.spec import EncoderSpec
from captionry.features.store import FeatureIndex
from captionry.metrics.frequencies import is_cider_always_zero, is_small_split
from captionry.models import Generator, build_generator
from captionry.models.confidence import MIN_CALIBRATION_IMAGES, ConfidenceModel
from captionry.models.discriminator import Discriminator
from captionry.pipeline.phase_builder import StageInputs, create_phase_builders
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import Recipe
from captionry.recipe.phases import PHASES, list_enabled_phases
from captionry.storage.cache_keys import compute_cache_key, get_key_fields
from captionry.storage.paths import Location
from captionry.text.tokenized import TokenizedCaptions
from captionry.training.corpus import TrainingSplit
from captionry.training.sampler import get_min_batch_size
from captionry.training.stage import Stage
from captionry.utils.errors import CaptionryError

# Values of `Prediction.phase` that are not phases.
ENSEMBLE = "ensemble"  # the selected generators of all members
INIT = "init"  # the model that the run starts from

_TRAINING_REVISION = 2  # increment it when a code change makes the same settings train a different model
_TRAINING_FREQUENCIES_MARKER = "training-frequencies"  # in the keys of phases that validate on a small split


@dataclass(frozen=True)
class Prediction:
    """The stage that captions one split with the best generator of one phase."""

    stage: Stage
    phase: str
    split: Split
    decoding: DecodingSettings
    is_final: bool  # whether it uses the bundle's model and decoding settings


class TrainingPlan:
    """The stages of a run. The plan is pickled to the workers, so it holds no model.

    A stage's key contains only what the stage depends on. For example, runs that differ only in `gan.lambda` share
    their MLE and discriminator stages.
    """

    phases: dict[str, Stage]  # the enabled phases, in execution order
    auxiliary_stages: dict[str, Stage]  # the auxiliary stages of those phases, such as the guidance index
    uses_training_frequencies: bool

    def __init__(
        self, recipe: Recipe, dataset: Dataset, text_resources: TextResources, index: FeatureIndex, store: Location
    ) -> None:
        self.recipe = recipe
        self.text_resources = text_resources
        self.shape = index.shape
        self.store = store
        self.vocabulary = text_resources.lexicon.vocabulary
        self.splits = {split: self._build_split(dataset, split, index) for split in list_used_splits(recipe)}
        self._training_images = TrainingImages.from_examples(dataset.split("train"))
        if text_resources.initial_checkpoint:
            self._training_images |= text_resources.initial_checkpoint.bundle.training_images
        self._validates_on_train = bool(dataset.validation_stride)
        self._features_key = index.directory.name
        self._plan_phases()
        # The plans of the ensemble members after the first.
        self.other_members: list[TrainingPlan] = [
            self._create_member_plan(recipe.seed + offset) for offset in range(1, recipe.members)
        ]

    @property
    def members(self) -> list["TrainingPlan"]:
        return [self, *self.other_members]

    def copy_initial_checkpoint(self, directory: Location) -> "TrainingPlan":
        """Return a plan that loads `init` from a copy in `directory`, for workers that cannot read the original."""
        checkpoint = self.text_resources.initial_checkpoint
        if checkpoint is None:
            return self
        text_resources = replace(self.text_resources, initial_checkpoint=checkpoint.copy_to(directory))
        plan = copy.copy(self)
        plan.other_members = [copy.copy(member) for member in self.other_members]
        for member in plan.members:
            member.text_resources = text_resources
        return plan

    def get_previous_generator_phase(self, phase: str) -> str | None:
        """Return the last phase before `phase` that trains the generator, or None if there is none."""
        names = list(self.phases)
        earlier_names = names[: names.index(phase)]
        return next((name for name in reversed(earlier_names) if PHASES[name].trains_generator), None)

    def get_selected_phase(self) -> str:
        """Return the generator phase with the highest validation CIDEr. The earliest phase wins a tie."""
        return max(self._list_generator_phases(), key=lambda phase: get_best_metrics(self.phases[phase])["CIDEr"])

    def list_predictions(self) -> list[Prediction]:
        """Return the prediction stages. The phases must be complete.

        The validation split is captioned after each generator phase of the first member, and the test split only by
        the bundle's model.
        """
        decoding = self.recipe.decoding
        phase_decodings = [decoding] if decoding.method == "greedy" else [GREEDY, decoding]
        final_phase = ENSEMBLE if self.other_members else self.get_selected_phase()
        requests: list[tuple[str, Split, DecodingSettings]] = []
        if self.text_resources.initial_checkpoint:
            requests.append((INIT, "val", decoding))
        for phase in self._list_generator_phases():
            requests += [(phase, "val", settings) for settings in phase_decodings]
        if self.other_members:
            requests.append((ENSEMBLE, "val", decoding))
        if "test" in self.splits:
            requests.append((final_phase, "test", decoding))

        predictions = []
        for phase, split, settings in requests:
            stage = self._plan_prediction_stage(phase, split, settings)
            is_final = phase == final_phase and settings == decoding
            predictions.append(Prediction(stage, phase, split, settings, is_final))
        return predictions

    def get_final_prediction(self) -> Prediction:
        """Return the bundle's prediction of the validation split. The phases must be complete."""
        return next(prediction for prediction in self.list_predictions() if prediction.is_final)

    def get_confidence_stage(self) -> Stage | None:
        """Return the calibration stage, or None with too few held-out images. The phases must be complete."""
        if self._validates_on_train or len(self.splits["val"]) < MIN_CALIBRATION_IMAGES:
            return None
        return Stage.from_inputs(self.store, "confidence", self.get_final_prediction().stage.key)

    def is_done(self) -> bool:
        """Return whether every stage is in the store."""
        if not all(stage.is_done() for member in self.members for stage in member.phases.values()):
            return False
        if not all(prediction.stage.is_done() for prediction in self.list_predictions()):
            return False
        confidence_stage = self.get_confidence_stage()
        return confidence_stage is None or confidence_stage.is_done()

    def load_generator(self, phase: str) -> Generator:
        """Load the generator from the best epoch of `phase`."""
        generator = build_generator(self.recipe.generator, self.shape, len(self.vocabulary))
        generator.load_state_dict(self.phases[phase].load_weights())
        return generator.eval()

    def load_inference_generator(self, phase: str) -> Generator:
        """Load the generator as a bundle stores it, so that predictions equal the bundle's captions."""
        generator = self.load_generator(phase)
        for builder in self.builders.values():
            builder.prepare_for_inference(generator)
        return generator

    def load_selected_generators(self) -> list[Generator]:
        return [member.load_inference_generator(member.get_selected_phase()) for member in self.members]

    def load_discriminator(self) -> Discriminator:
        """Load the pre-trained discriminator, without the updates of the GAN phase."""
        discriminator = Discriminator(self.recipe.discriminator, self.shape, len(self.vocabulary))
        discriminator.load_state_dict(self.phases["discriminator"].load_weights())
        return discriminator.eval()

    def build_bundle(self, encoder: EncoderSpec, scores: dict[str, Any]) -> Bundle:
        generators = self.load_selected_generators()
        return Bundle(
            generators[0],
            self.vocabulary,
            self.recipe,
            encoder,
            self.shape,
            scores,
            generators[1:],
            training_images=self._training_images,
            confidence=self._load_confidence_model(),
        )

    def _build_split(self, dataset: Dataset, split: Split, index: FeatureIndex) -> TrainingSplit:
        examples = dataset.split(split)
        captions = TokenizedCaptions(examples.iterate_column("captions"), self.vocabulary)
        features = index.build_reader(examples)
        view_features = features
        view_count = self.recipe.encoder.views
        if split == "train" and view_count > 1:
            views = (example.with_view(view_index) for example in examples for view_index in range(view_count))
            view_features = index.build_reader(ExampleTable.from_rows(views))
        return TrainingSplit(features, captions, dataset.compute_fingerprint(split), view_features)

    def _create_member_plan(self, seed: int) -> "TrainingPlan":
        """Return the plan of a single-member run with `seed`. It shares this plan's tokenized splits."""
        member = copy.copy(self)
        member.recipe = self.recipe.model_copy(update={"seed": seed, "members": 1})
        member.other_members = []
        member._plan_phases()
        return member

    def _plan_phases(self) -> None:
        self.builders = create_phase_builders(self.recipe)
        self.phases, self.auxiliary_stages = self._plan_stages(use_training_frequencies=False)
        self.uses_training_frequencies = self._needs_training_frequencies(self.phases["mle"])
        if self.uses_training_frequencies:
            self.phases, self.auxiliary_stages = self._plan_stages(use_training_frequencies=True)

    def _plan_stages(self, use_training_frequencies: bool) -> tuple[dict[str, Stage], dict[str, Stage]]:
        """Return the stages of the phases, and their auxiliary stages."""
        recipe = self.recipe
        text_fields = get_key_fields(recipe.text, exclude={"glove", "require_glove"})
        data_inputs = [
            self._features_key,
            recipe.encoder.views,
            self.splits["train"].fingerprint,
            self.splits["val"].fingerprint,
            recipe.seed,
            text_fields,
            recipe.validation.every_steps,
            # The vocabulary also depends on the version of the library that learns subwords.
            compute_cache_key(self.vocabulary.words),
            _TRAINING_REVISION,
        ]
        model_inputs = [
            self.text_resources.initial_weights_checksum,
            recipe.precision,
            recipe.generator,
            # Validation decodes with these settings to select the best epoch.
            get_key_fields(recipe.decoding, exclude={"rerank"}),
        ]
        if use_training_frequencies:
            model_inputs.append(_TRAINING_FREQUENCIES_MARKER)

        phase_stages: dict[str, Stage] = {}
        auxiliary_stages: dict[str, Stage] = {}
        for name, builder in self.builders.items():
            inputs = StageInputs(
                store=self.store,
                train_fingerprint=self.splits["train"].fingerprint,
                text_fields=text_fields,
                data_inputs=data_inputs,
                model_inputs=model_inputs,
                previous_keys=[stage.key for stage in [*auxiliary_stages.values(), *phase_stages.values()]],
                resources=self.text_resources.phase_resources.get(name),
            )
            phase_stages[name] = builder.plan_stage(inputs)
            auxiliary_stages |= builder.plan_auxiliary_stages(inputs, phase_stages[name])
        return phase_stages, auxiliary_stages

    def _needs_training_frequencies(self, plain_mle_stage: Stage) -> bool:
        """Return whether validation CIDEr also counts document frequencies over training references.

        `plain_mle_stage` is the MLE stage that counts them over the validation split only. For a small split, only the
        first release wrote that stage. Its scores are valid unless they are always 0, so it is reused, and the later
        phases are scored in the same way to remain comparable with it.
        """
        references = self.splits["val"].captions
        if not is_small_split(len(references)):
            return False
        return is_cider_always_zero(references.iterate_texts()) or not plain_mle_stage.is_started()

    def _plan_prediction_stage(self, phase: str, split: Split, decoding: DecodingSettings) -> Stage:
        inputs = [self._compute_model_key(phase), self.splits[split].fingerprint, decoding]
        for builder in self.builders.values():
            inputs += builder.list_prediction_key_inputs()
        return Stage.from_inputs(self.store, "predictions", *inputs)

    def _compute_model_key(self, phase: str) -> str:
        """Return the key that identifies the weights of a phase, of `ENSEMBLE` or of `INIT`."""
        if phase == ENSEMBLE:
            return compute_cache_key([member.phases[member.get_selected_phase()].key for member in self.members])
        if phase == INIT:
            return compute_cache_key(self.text_resources.initial_weights_checksum, self._features_key)
        return self.phases[phase].key

    def _load_confidence_model(self) -> ConfidenceModel | None:
        stage = self.get_confidence_stage()
        if stage is None:
            return None
        confidence = ConfidenceModel(len(self.vocabulary), self.shape.pooled)
        confidence.load_state_dict(stage.load_weights())
        return confidence

    def _list_generator_phases(self) -> list[str]:
        return [name for name in self.phases if PHASES[name].trains_generator]


def list_used_splits(recipe: Recipe) -> list[Split]:
    return ["train", "val", "test"] if recipe.evaluation.test else ["train", "val"]


def get_enabled_phases(recipe: Recipe) -> dict[str, PhaseSettings]:
    """Return the recipe section of each enabled phase, in execution order."""
    return {phase.name: phase.get_settings(recipe) for phase in list_enabled_phases(recipe)}


def get_max_workers(recipe: Recipe, train_images: int) -> int:
    """Return the size of the smallest batch, since each worker requires at least one image of every batch."""
    max_workers = min(
        get_min_batch_size(train_images, settings.batch_size) for settings in get_enabled_phases(recipe).values()
    )
    if recipe.workers and recipe.workers > max_workers:
        raise CaptionryError(
            f"workers={recipe.workers} is more than the {max_workers} images of the smallest batch. "
            "Use fewer workers, or raise batch_size."
        )
    return max_workers


def get_best_metrics(stage: Stage) -> dict[str, float]:
    """Return the validation metrics of the best epoch of a completed phase."""
    result = stage.read_result()
    return next(row["val"] for row in result["history"] if row["epoch"] == result["best_epoch"])
