"""Caption generators, their registry, and the discriminator.

A new generator is one file, with a `GeneratorSettings` and a `Generator` subclass, and one `register_generator` call.
"""

from captionry.config.generators import RnnSettings, TextGuidedSettings, TransformerSettings
from captionry.models.base import Generator
from captionry.models.packed import PackedGenerator
from captionry.models.registry import GENERATORS, build_generator, register_generator
from captionry.models.rnn import RnnGenerator
from captionry.models.text_guided.generator import TextGuidedGenerator
from captionry.models.transformer import TransformerGenerator

__all__ = ["GENERATORS", "Generator", "PackedGenerator", "build_generator", "register_generator"]

register_generator(TransformerSettings, TransformerGenerator)
register_generator(RnnSettings, RnnGenerator)
register_generator(TextGuidedSettings, TextGuidedGenerator)
