"""Preparation of a run: reads the data set, and completes the recipe with settings that depend on its size."""

import math
from typing import Any

from captionry.data import Dataset, read_dataset
from captionry.recipe import Recipe
from captionry.storage.cache_keys import get_key_fields
from captionry.storage.paths import Location, PathLike
from captionry.training.sampler import count_steps_per_epoch

# Fine-tuning settings for small data sets, chosen on validation data (docs/results.md).
_MAX_SMALL_IMAGE_COUNT = 1000
_MIN_HOLDOUT_IMAGE_COUNT = 100  # below this, a 10% validation split is too small to select an epoch
_MIN_STEP_COUNT = 60
_VALIDATION_COUNT = 6
_LEARNING_RATE = 4e-4
_DISTILLATION_IMAGE_COUNT = 50  # the teacher model is weighted like this number of training images
_MIN_DISTILLATION_WEIGHT = 0.3
_MAX_DISTILLATION_WEIGHT = 10.0


def prepare_training_data(
    data: PathLike, recipe: Recipe, images: PathLike | None, store: Location, is_search: bool = False
) -> tuple[Recipe, Dataset]:
    """Return the completed recipe and the data set. A search keeps its held-out splits and its GAN phase."""
    dataset = read_dataset(data, recipe.data, images, store)
    dataset.require_usable(recipe.data)
    if recipe.init and not _sets_all_mle_keys(recipe):
        if len(dataset.examples) < _MIN_HOLDOUT_IMAGE_COUNT and not is_search:
            recipe = _set_defaults(recipe, {"data.holdout_share": 0, "gan.epochs": 0})
            dataset = read_dataset(data, recipe.data, images, store)
        recipe = _set_defaults(recipe, _choose_fine_tuning_settings(recipe, len(dataset.split("train"))))
    dataset = dataset.with_validation_limit(recipe.validation.max_images)
    if not recipe.data.holdout_share:
        if not dataset.split("test"):
            recipe = recipe.with_overrides({"evaluation.test": False}, "The recipe")
        if not dataset.split("val") and not is_search:
            dataset = dataset.with_validation_on_train(recipe.validation.max_images)
    return recipe, dataset


def _choose_fine_tuning_settings(recipe: Recipe, image_count: int) -> dict[str, Any]:
    """Return the defaults, by dotted key, for fine-tuning on `image_count` training images."""
    if not 0 < image_count <= _MAX_SMALL_IMAGE_COUNT:
        return {}
    weight = round(_DISTILLATION_IMAGE_COUNT / image_count, 2)
    settings: dict[str, Any] = {
        "mle.learning_rate": _LEARNING_RATE,
        "mle.distillation_weight": min(max(weight, _MIN_DISTILLATION_WEIGHT), _MAX_DISTILLATION_WEIGHT),
    }
    epoch_count = math.ceil(_MIN_STEP_COUNT / count_steps_per_epoch(image_count, recipe.mle.batch_size))
    if epoch_count > recipe.mle.epochs:
        settings["mle.epochs"] = epoch_count
        settings["validation.every_steps"] = _MIN_STEP_COUNT // _VALIDATION_COUNT
    return settings


def _sets_all_mle_keys(recipe: Recipe) -> bool:
    """Return whether the recipe sets every MLE key, as a bundle's recipe does to reproduce its run exactly."""
    return recipe.mle.model_fields_set >= get_key_fields(recipe.mle).keys()


def _set_defaults(recipe: Recipe, defaults: dict[str, Any]) -> Recipe:
    """Return a copy of `recipe` with each dotted key of `defaults` that it does not set explicitly."""
    overrides = {}
    for key, value in defaults.items():
        section, _, name = key.partition(".")
        if name not in getattr(recipe, section).model_fields_set:
            overrides[key] = value
    return recipe.with_overrides(overrides, "The recipe")
