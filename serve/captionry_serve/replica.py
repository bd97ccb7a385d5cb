"""The model deployment. A replica holds every model and one copy of each encoder, and batches requests."""

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from PIL import Image
from ray import serve

from captionry.config.sections import CaptionOptions
from captionry.encoders.encoder import Encoder
from captionry.encoders.features import Features
from captionry.inference.captioner import Candidate, Captioner
from captionry.utils.devices import select_worker_device
from captionry.utils.errors import CaptionryError, ImageError
from captionry.utils.formatting import suggest_closest_name
from captionry_serve.http.schemas import Caption, CaptionResponse, ModelInfo, RequestError
from captionry_serve.model_source import Source
from captionry_serve.ray_internals import restrict_grpc_to_loopback
from captionry_serve.settings import MAX_MODEL_NAME_LENGTH

MAX_BATCH_SIZE = 16


class _BatchItem(NamedTuple):
    model_name: str
    options: CaptionOptions
    pixels: list[np.ndarray]  # uint8 [height, width, 3] for each of the model's encoders


class Replica:
    """The constructor loads and warms up the models. Serve routes no request to a replica before it returns."""

    def __init__(self, sources: dict[str, Source], thread_count: int) -> None:
        restrict_grpc_to_loopback()
        # PyTorch runs on one thread. A second thread would get a separate OpenMP pool, which slows both.
        self._model_executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(thread_count,))
        self._captioners: dict[str, Captioner] = {}
        self._model_executor.submit(self._load_models, sources, thread_count).result()
        self._versions = {name: source.version for name, source in sources.items()}
        self._image_executor = ThreadPoolExecutor(thread_count)

    async def list_models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                name=name,
                version=self._versions[name],
                encoders=[spec.name.rpartition("/")[2] for spec in captioner.model.encoders],  # hides local paths
                words=len(captioner.model.vocabulary.words),
                defaults=captioner.model.resolve_options({}).model_dump(),
            )
            for name, captioner in self._captioners.items()
        ]

    async def caption_image(
        self, model_name: str | None, image: bytes, overrides: dict[str, Any]
    ) -> CaptionResponse | RequestError:
        """Caption `image`. The model name, the option `overrides` and the image are validated before batching."""
        if model_name is None:
            model_name = next(iter(self._captioners))
        captioner = self._captioners.get(model_name)
        if captioner is None:
            truncated_name = model_name[:MAX_MODEL_NAME_LENGTH]
            suggestion = suggest_closest_name(truncated_name, self._captioners)
            return RequestError(404, f"There is no model '{truncated_name}'. {suggestion}")
        try:
            options = captioner.model.resolve_options(overrides)
            pixels = await asyncio.wrap_future(self._image_executor.submit(captioner.load_pixels, image))
        except ImageError as error:
            return RequestError(400, f"Cannot use this image: {error}.")
        except CaptionryError as error:
            return RequestError(422, str(error))
        result = await self._caption_batch(_BatchItem(model_name, options, pixels))
        if isinstance(result, Exception):
            raise result
        best, *alternatives = (Caption(**candidate._asdict()) for candidate in result)
        version = self._versions[model_name]
        return CaptionResponse(**best.model_dump(), model=model_name, version=version, alternatives=alternatives)

    # Requests that arrive during one batch form the next, so a single request has no batching delay.
    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _caption_batch(self, items: list[_BatchItem]) -> list[list[Candidate] | Exception]:
        try:
            return [*await self._submit_batch(items)]
        except Exception as error:
            if len(items) == 1:
                return [error]
            # Retry each item separately, so that only the item that caused the error fails.
            results = await asyncio.gather(*(self._submit_batch([item]) for item in items), return_exceptions=True)
            return [result[0] if isinstance(result, list) else RuntimeError(result) for result in results]

    def _submit_batch(self, items: list[_BatchItem]) -> asyncio.Future[list[list[Candidate]]]:
        return asyncio.wrap_future(self._model_executor.submit(self._run_batch, items))

    def _run_batch(self, items: list[_BatchItem]) -> list[list[Candidate]]:
        """Encode the images of each model together, and decode those with equal options together."""
        groups: dict[str, dict[CaptionOptions, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, item in enumerate(items):
            groups[item.model_name][item.options].append(index)
        results: dict[int, list[Candidate]] = {}
        for model_name, indices_by_options in groups.items():
            captioner = self._captioners[model_name]
            pixels = [items[index].pixels for indices in indices_by_options.values() for index in indices]
            features = captioner.encode(pixels)
            start = 0
            for options, indices in indices_by_options.items():
                end = start + len(indices)
                group_features = Features(*(tensor[start:end] for tensor in features))
                results.update(zip(indices, captioner.generate_candidates(group_features, options), strict=True))
                start = end
        return [results[index] for index in range(len(items))]

    def _load_models(self, sources: dict[str, Source], thread_count: int) -> None:
        has_reserved_gpu = ray.is_initialized() and bool(ray.get_gpu_ids())
        device = select_worker_device(has_reserved_gpu)
        encoders: dict[str, Encoder] = {}
        for name, source in sources.items():
            captioner = Captioner(source.load_model(), device, loaded=encoders)
            self._captioners[name] = captioner
            warmup_item = _BatchItem(
                name, captioner.model.resolve_options({}), captioner.load_pixels(Image.new("RGB", (64, 64)))
            )
            for batch_size in {1, thread_count}:  # on a CPU, one image and several take different code paths
                self._run_batch([warmup_item] * batch_size)
