"""The reward of the GAN phase as a Gymnasium environment. It requires the `gym` extra. See docs/training.md."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from captionry.data.check import find_unreadable_images
from captionry.encoders.spec import resolve_encoder
from captionry.features.store import FeatureStore
from captionry.pipeline.plan import TrainingPlan
from captionry.pipeline.preparation import prepare_training_data
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import Recipe, load_recipe
from captionry.rewards.weighted_sum import Reward
from captionry.storage.paths import PathLike, open_store
from captionry.text.vocabulary import END
from captionry.utils.errors import CaptionryError
from captionry.utils.events import ignore_event
from captionry.utils.formatting import format_count

_MAX_FEATURE_VALUE = float(np.finfo(np.float16).max)
_END_ACTION = 0

Observation = dict[str, np.ndarray]


class CaptionEnvironment(gymnasium.Env[Observation, int]):
    """An episode generates one caption for one training image. Action 0 ends it, and action i appends `words[i]`."""

    def __init__(self, plan: TrainingPlan) -> None:
        recipe = plan.recipe
        shape = plan.shape
        self._train_split = plan.splits["train"]
        self._vocabulary = plan.vocabulary
        self._max_length = recipe.text.max_length
        discriminator = None
        if recipe.gan.lambda_:
            if "discriminator" not in plan.phases or not plan.phases["discriminator"].is_done():
                raise CaptionryError(
                    f"gan.lambda={recipe.gan.lambda_}, but the store has no discriminator for this data and recipe. "
                    "Train one with `captionry run` and gan.epochs above 0, or set gan.lambda to 0."
                )
            discriminator = plan.load_discriminator()
        self._reward = Reward(recipe.gan, self._train_split.captions, self._max_length, discriminator)
        self.words = ["", *plan.vocabulary.words]
        self.action_space = spaces.Discrete(len(self.words))  # type: ignore[assignment]
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            pooled=spaces.Box(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE, (shape.pooled,)),
            grid=spaces.Box(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE, (shape.cells, shape.cell_width)),
            words=spaces.MultiDiscrete([len(self.words)] * self._max_length),
        )
        self._is_running = False

    @classmethod
    def open(
        cls,
        data: PathLike,
        *,
        recipe: Recipe | None = None,
        images: PathLike | None = None,
        store: PathLike | None = None,
    ) -> "CaptionEnvironment":
        """Create the environment from the stages that `extract` or `run` stored for the same arguments."""
        store_location = open_store(store)
        recipe, dataset = prepare_training_data(data, recipe or load_recipe(), images, store_location)
        index = FeatureStore(store_location, resolve_encoder(recipe.encoder)).read_index()
        if index.shard_names:  # exclude the unreadable images that extraction skipped
            unreadable = find_unreadable_images(
                index.select_missing(dataset.examples), dataset.image_root, ignore_event
            )
            dataset = dataset.drop_images(unreadable)
        if index.select_missing(dataset.with_views(recipe.encoder.views)):
            raise CaptionryError(f"The store {store_location} lacks features of {data}. Run `captionry extract` first.")
        return cls(TrainingPlan(recipe, dataset, TextResources.build(recipe, dataset), index, store_location))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options["image"]` is an index into the training split; the default is a random index."""
        super().reset(seed=seed)
        image_count = len(self._train_split)
        random_index = self.np_random.integers(image_count)
        image_index = int((options or {}).get("image", random_index))
        if not 0 <= image_index < image_count:
            raise CaptionryError(
                f"There is no image {image_index}: the training split has {format_count(image_count, 'image')}."
            )
        self._image_indices = np.array([image_index])
        self._features = self._train_split.features.read(self._image_indices)
        self._actions = np.empty(0, np.int64)
        self._is_running = True
        return self._build_observation(), {"image": image_index}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Append one token. The reward is 0 until the caption ends or reaches `text.max_length`."""
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() before step().")
        if not self.action_space.contains(action):
            raise gymnasium.error.InvalidAction(f"action must be an integer in [0, {len(self.words)}); got {action!r}.")
        self._actions = np.append(self._actions, action)
        self._is_running = bool(action != _END_ACTION) and len(self._actions) < self._max_length
        if self._is_running:
            return self._build_observation(), 0.0, False, False, {}
        token_ids = torch.from_numpy(self._actions + END)  # END directly precedes the ids of the words
        scores = self._reward(self._image_indices, self._features, token_ids[None, None])
        terms = {name: float(score) for name, score in scores.items()}
        reward = terms.pop("reward")
        info = {"caption": self._vocabulary.to_text(token_ids.tolist()), **terms}
        return self._build_observation(), reward, True, False, info

    def _build_observation(self) -> Observation:
        return {
            "pooled": self._features.pooled[0].float().numpy(),
            "grid": self._features.grid[0].float().numpy(),
            "words": np.pad(self._actions, (0, self._max_length - len(self._actions))),
        }


gymnasium.register("captionry/Caption-v0", lambda **options: CaptionEnvironment.open(**options))
