import re
import subprocess
import sys
from pathlib import Path

import pytest

from captionry import CaptionryError
from captionry.config.sections import DecodingSettings
from captionry.config.yaml_files import list_shipped_files
from captionry.models import GENERATORS
from captionry.recipe import Recipe, load_recipe, parse_overrides


@pytest.mark.parametrize("name", list_shipped_files("recipe"))
def test_shipped_recipe_round_trips(name):
    recipe = load_recipe(name)
    assert Recipe.parse(recipe.model_dump(), name) == recipe


@pytest.mark.parametrize("overrides", [{}, {"init": "starter"}, {"generator.kind": "text-guided"}], ids=str)
def test_loading_recipe_does_not_import_torch(overrides):
    script = f"""
import sys
from captionry.recipe import load_recipe
from captionry.recipe.phases import list_enabled_phases
assert list_enabled_phases(load_recipe(overrides={overrides!r}))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_overrides_take_precedence_over_extended_recipes(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: demo\nmle: {learning_rate: 1e-4}")
    (tmp_path / "child.yaml").write_text("extends: base.yaml\r\ngan:\r\n  lambda: 0.5\r\n  epochs: 9", "utf-16")
    recipe = load_recipe(tmp_path / "child.yaml", parse_overrides(["gan.epochs=1", "workers=null"]))
    assert (recipe.mle.learning_rate, recipe.gan.lambda_, recipe.gan.epochs) == (1e-4, 0.5, 1)
    assert recipe.mle.epochs == load_recipe("demo").mle.epochs


def test_changing_generator_kind_resets_section():
    generator = load_recipe("demo", {"generator.cell": "gru", "generator.kind": "rnn"}).generator
    assert (generator.cell, generator.layers) == ("gru", 1)


def test_changing_discriminator_kind_keeps_section():
    assert load_recipe("demo", {"discriminator.kind": "cnn"}).discriminator.width == 64


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("gan.lamda=0.3", "gan: unknown key 'lamda'. Did you mean 'lambda'"),
        ("worker=2", "Did you mean 'workers'"),
        ("generator.layer=2", "generator: unknown key 'layer'. Did you mean 'layers'"),
        ("generator.kind=transfomer", "Did you mean 'transformer'"),
        ("gan.lambda=2", "gan.lambda: .* less than or equal to 1, not '2'"),
        ("mle.learning_rate=nan", "mle.learning_rate"),
        ("gan.samples=1", "needs 2 samples"),
        ("generator.heads=5", "multiple of"),
        ("decoding.rerank=true", "needs a text-guided generator"),
        ("mle.epochs", "key=value"),
    ],
)
def test_invalid_override_error_names_key(assignment, message):
    with pytest.raises(CaptionryError, match=message):
        load_recipe("default", parse_overrides([assignment]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mle: {epochs: 1}\nmle: {batch_size: 2}", "line 2: .*'mle' appears twice"),
        ("mle:\n\tepochs: 1", "line 2"),
        ("- a list", "keys and values"),
        ("extends: child.yaml", "extends itself"),
        ("extends: defualt", "Did you mean 'default'"),
    ],
)
def test_invalid_recipe_file_is_rejected(tmp_path, text, message):
    (tmp_path / "child.yaml").write_text(text)
    with pytest.raises(CaptionryError, match=message):
        load_recipe(tmp_path / "child.yaml")


def test_decoding_option_selects_its_method():
    assert DecodingSettings().with_overrides({"temperature": 0.5}).method == "sample"
    assert DecodingSettings(method="greedy").with_overrides({"beam_size": 2}).method == "beam"


def format_yaml_scalar(value):
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


@pytest.mark.parametrize("kind", GENERATORS)
def test_docs_list_every_key_with_its_default(kind):
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    documented_defaults = set(re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", page, re.MULTILINE))
    defaults = {}
    for name, section in load_recipe(overrides={"generator.kind": kind}).model_dump().items():
        if isinstance(section, dict):
            defaults |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            defaults[name] = section
    for key, value in defaults.items():
        assert (key, format_yaml_scalar(value)) in documented_defaults
