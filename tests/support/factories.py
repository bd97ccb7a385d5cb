"""Small inputs that the tests make for themselves."""

import io
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from captionry.bundle import Bundle
from captionry.config.sections import EncoderSettings
from captionry.data import Dataset, Example, ExampleTable
from captionry.decoding.beam import BeamSearch
from captionry.decoding.strategy import decode_eagerly
from captionry.encoders.features import Features, FeatureShape
from captionry.encoders.spec import EncoderSpec, resolve_encoder
from captionry.features.store import FeatureStore
from captionry.images.preprocessing import Preprocessing
from captionry.models import GENERATORS, build_generator
from captionry.pipeline.plan import TrainingPlan
from captionry.pipeline.runner import StageRunner
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import load_recipe
from captionry.report.builder import build_report
from captionry.storage.paths import Location
from captionry.text.vocabulary import Vocabulary
from captionry.training.distributed import DistributedContext
from captionry.utils.events import ignore_event

CPU = torch.device("cpu")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
SHAPE = FeatureShape(pooled=12, cells=4, cell_width=8)
SPEC = EncoderSpec(
    name="none",
    revision=None,
    checksum="0",
    family="timm",
    preprocessing=Preprocessing(
        size=(32, 32), resize=(32, 32), keep_aspect=False, resample="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
    ),
    grid=2,
    precision="float32",
)
TINY = {
    "precision": "float32",
    "text.max_length": 12,
    "text.min_count": 2,
    "generator.width": 32,
    "generator.layers": 1,
    "mle.epochs": 2,
    "mle.batch_size": 11,
    "mle.learning_rate": 1e-2,
    "discriminator.epochs": 2,
    "discriminator.batch_size": 11,
    "discriminator.width": 16,
    "gan.epochs": 2,
    "gan.batch_size": 11,
    "gan.learning_rate": 1e-3,
    "evaluation.meteor": False,
}
GUIDED = {
    "generator.neighbours": 6,
    "generator.consensus": 5,
    "generator.guidance_captions": 3,
    "generator.sentence_width": 8,
    "attributes.batch_size": 11,
    "attributes.learning_rate": 0.05,
}
NO_DROPOUT = {"generator.dropout": 0, "generator.feature_dropout": 0, "discriminator.dropout": 0}

_ANIMALS = ["dog", "cat", "horse", "bird"]
_LOCATIONS = ["grass", "snow", "sand"]
_TEMPLATES = ["a {} runs on the {}", "the {} is on {} today", "one {} in some {}", "a small {} plays about on the {}"]


def build_random_features(count, shape=SHAPE, seed=0):
    flat = torch.randn(count, shape.values, generator=torch.Generator().manual_seed(seed))
    return Features.from_flat(flat.half(), shape)


def build_toy_generator(kind, vocabulary_size, **settings):
    """Untrained. A text-guided one has an index of 30 random images."""
    torch.manual_seed(0)
    generator = build_generator(GENERATORS[kind].settings_class(width=16, layers=2, **settings), SHAPE, vocabulary_size)
    if kind == "text-guided":
        guide = generator.guide
        guide._neighbour_count = 4
        guide._guidance_count = 3
        torch.nn.init.normal_(guide.head.output.weight)
        keys, sketches = guide.compute_descriptors(build_random_features(30, seed=99))
        index = {"captions": torch.randint(4, vocabulary_size, (30, 2, 5)), "sentences": torch.randn(60, 256)}
        guide.load_state_dict(guide.state_dict() | index | {"keys": keys, "sketches": sketches})
    return generator


@torch.no_grad()
def beam_search(generator, context, max_length, beams, length_penalty):
    return decode_eagerly(BeamSearch(max_length, beams, length_penalty), generator, context, []).captions[:, 0]


def write_sentence_encoder(directory):
    """A tiny random BERT that knows the toy words."""
    if not directory.exists():
        import tokenizers
        import transformers

        words = ["[PAD]", "[UNK]", *_ANIMALS, *_LOCATIONS]
        sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1}
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(directory)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(directory / "tokenizer.json"))
    return str(directory)


def build_toy_data(store):
    """Images with one to four captions each, some with a rare word, and features that tell what they show."""
    rng = random.Random(0)
    examples = []
    features = build_random_features(80)
    for number, split in enumerate(["train"] * 50 + ["val"] * 17 + ["test"] * 13):
        animal = rng.randrange(4)
        location = rng.randrange(3)
        features.pooled[number, [animal, 4 + location]] += 8
        features.grid[number, number % 4, [animal, 4 + location]] += 8
        captions = [t.format(_ANIMALS[animal], _LOCATIONS[location]) for t in rng.sample(_TEMPLATES, rng.randint(1, 4))]
        captions[0] += f" rare{number}" if number % 5 == 0 else ""
        name = f"{number:03}.jpg"
        examples.append(Example(name, number, captions, split, path=name, fingerprint=name))
    feature_store = FeatureStore(store, SPEC)
    names = [example.image for example in examples]
    if not feature_store.read_index().shard_names:
        for part in (slice(0, 30), slice(30, None)):
            feature_store.write(names[part], names[part], Features(features.pooled[part], features.grid[part]))
    return Dataset(store, store, "toy", ExampleTable.from_rows(examples), [], []), feature_store.read_index()


def edit_split(dataset, split, edit):
    return replace(
        dataset, examples=ExampleTable.from_rows(edit(e) if e.split == split else e for e in dataset.examples)
    )


def build_toy_plan(directory, overrides=None, edit=None):
    if (overrides or {}).get("generator.kind") == "text-guided":
        overrides = GUIDED | {"generator.sentence_encoder": write_sentence_encoder(directory / "sentences")} | overrides
    store = Location.from_uri(directory)
    recipe = load_recipe(overrides=TINY | (overrides or {}))
    dataset, index = build_toy_data(store)
    if edit:
        dataset = edit(dataset)
    return TrainingPlan(recipe, dataset, TextResources.build(recipe, dataset), index, store)


def train_plan(directory, overrides=None, progress=ignore_event, callback=None):
    plan = build_toy_plan(directory, overrides)
    StageRunner(plan, DistributedContext(CPU), progress, callback).run()
    return plan


def build_bundle(plan):
    return plan.build_bundle(SPEC, {})


def write_bundles(directory, *names):
    """Untrained models that share a tiny encoder, and whose captions differ from image to image."""
    import timm

    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), str(directory), safe_serialization=True)
    spec = resolve_encoder(EncoderSettings(name=str(directory), precision="float32"))
    shape = FeatureShape(64, 16, 64)
    recipe = load_recipe(overrides=TINY)
    vocabulary = Vocabulary([*_ANIMALS, *_LOCATIONS, "=sum", "<b>"])
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        generator = build_generator(recipe.generator, shape, len(vocabulary)).requires_grad_(False)
        for parameter in generator.parameters():
            parameter *= 4
        Bundle(generator, vocabulary, recipe, spec, shape, {}).save(
            Location.from_uri(directory.parent / name / "model")
        )
    return [directory.parent / name for name in names]


def build_toy_report(plan, directory, dataset=None):
    dataset = dataset or build_toy_data(Location.from_uri(directory))[0]
    return build_report(plan, dataset, SPEC, Location.from_uri(directory / "predictions")).to_dict(), dataset


def build_noise_image(width=64, height=48, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_flickr(directory, count=10, lists=None):
    (directory / "Flicker8k_Dataset").mkdir(parents=True)
    for number in range(count):
        build_noise_image(seed=number).save(directory / "Flicker8k_Dataset" / f"{number}.jpg")
    lines = [f"{number}.jpg#{k}\tA dog , number {number} of kind {k} .\n" for number in range(count) for k in range(2)]
    (directory / "Flickr8k.token.txt").write_text("".join(lines))
    for name, numbers in (lists or {}).items():
        (directory / f"Flickr_8k.{name}Images.txt").write_text("".join(f"{number}.jpg\n" for number in numbers))
    return directory


def write_coco(directory, **ids_by_split):
    (directory / "annotations").mkdir(parents=True, exist_ok=True)
    for split, ids in ids_by_split.items():
        (directory / split).mkdir()
        for number in ids:
            build_noise_image(seed=number).save(directory / split / f"{number:012}.jpg")
        document = {
            "images": [{"id": number, "file_name": f"{number:012}.jpg"} for number in ids],
            "annotations": [{"image_id": number, "caption": f"Picture {number} of a cat. "} for number in ids],
        }
        (directory / "annotations" / f"captions_{split}.json").write_text(json.dumps(document))
    return directory
