"""Tests the library on an NVIDIA GPU, without Ray or network access."""

import pytest
import torch
import transformers
from torch.nn.functional import cosine_similarity

from captionry.config.sections import EncoderSettings
from captionry.decoding import decode
from captionry.encoders.encoder import Encoder
from captionry.encoders.spec import resolve_encoder
from captionry.models import GENERATORS, build_generator
from captionry.pipeline.plan import get_best_metrics
from captionry.pipeline.runner import StageRunner
from captionry.training.distributed import DistributedContext
from support.factories import CPU, NEEDS_GPU, build_noise_image, build_toy_plan

pytestmark = [NEEDS_GPU, pytest.mark.filterwarnings("error:Decoding without CUDA graphs")]

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("kind", GENERATORS)
def test_gpu_training_converges_and_decoding_matches_cpu(tmp_path, kind):
    overrides = {"mle.epochs": 30, "discriminator.epochs": 30, "discriminator.learning_rate": 1e-2}
    plan = build_toy_plan(tmp_path, overrides | {"generator.kind": kind, "precision": "auto"})
    StageRunner(plan, DistributedContext(GPU)).run()
    assert get_best_metrics(plan.phases["gan"])["CIDEr"] > 1
    assert get_best_metrics(plan.phases["discriminator"])["AUC_wrong"] > 0.7

    generator = build_generator(plan.recipe.generator, plan.shape, len(plan.vocabulary)).eval()
    generator.load_state_dict(plan.phases[plan.get_selected_phase()].load_weights())
    features = plan.splits["test"].features.read(range(13))
    cpu_tokens = decode(generator, features, plan.recipe.decoding, 12)
    cpu_captions = [plan.vocabulary.to_text(caption) for caption in cpu_tokens.tolist()]
    gpu_captions = plan.list_predictions()[-1].stage.read_result()["captions"]
    assert sum(actual == expected for actual, expected in zip(gpu_captions, cpu_captions, strict=True)) >= 12


def test_gpu_features_are_close_to_cpu_features(tmp_path):
    config = transformers.SiglipVisionConfig(hidden_size=96, intermediate_size=192, num_hidden_layers=2)
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path)
    transformers.SiglipImageProcessor().save_pretrained(tmp_path)
    spec = resolve_encoder(EncoderSettings(name=str(tmp_path)))
    pixels = [spec.preprocessing.load_pixels(build_noise_image(seed=seed)) for seed in range(70)]
    gpu_features = Encoder(spec, GPU).encode(pixels).to_flat().float()
    cpu_features = Encoder(spec, CPU).encode(pixels).to_flat().float()
    assert cosine_similarity(gpu_features, cpu_features).min() > 0.995
