"""The same model as Ray Serve's tutorials would deploy it: transformers in float32, one request at a time."""

import contextlib
import io
import math
import os
import socket
from collections.abc import Iterator

import torch
import transformers
from PIL import Image
from ray import serve
from starlette.requests import Request
from torch.nn import functional

from captionry.bundle import Bundle
from captionry.decoding import decode
from captionry.encoders.features import Features
from captionry_jobs.runtime.cluster import Cluster


class BaselineDeployment:
    """The decoder is ours, which favours it."""

    def __init__(self, model: str) -> None:
        self._bundle = Bundle.load(model)
        directory = self._bundle.encoder.fetch_directory()
        self._encoder = transformers.SiglipVisionModel.from_pretrained(directory, dtype=torch.float32)
        self._processor = transformers.AutoImageProcessor.from_pretrained(directory)

    async def __call__(self, request: Request) -> dict[str, str]:
        bundle = self._bundle
        image = Image.open(io.BytesIO(await request.body())).convert("RGB")
        with torch.no_grad():
            output = self._encoder(**self._processor(image, return_tensors="pt"))
        patches = output.last_hidden_state.mT.unflatten(2, (math.isqrt(output.last_hidden_state.shape[1]), -1))
        grid = functional.adaptive_avg_pool2d(patches, bundle.encoder.grid).flatten(2).mT
        features = Features(output.pooler_output.half(), grid.half())
        tokens = decode(bundle.generator, features, bundle.recipe.decoding, bundle.recipe.text.max_length)
        return {"caption": bundle.vocabulary.to_text(tokens[0].tolist())}


@contextlib.contextmanager
def serving(model: str, *, port: int, cluster: Cluster) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    with cluster.connect():
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(serve.deployment(BaselineDeployment, ray_actor_options={"num_cpus": os.cpu_count()}).bind(model))
        yield f"http://127.0.0.1:{port}"
