"""Settings added after the first release leave keys unchanged. test_stored_formats.py has the literal keys."""

from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from captionry import CaptionryError
from captionry.config.sections import BaseConfig
from captionry.recipe import Recipe
from captionry.storage.cache_keys import Neutral, compute_cache_key
from captionry.storage.format_versions import check_format


class OldSection(BaseConfig):
    lambda_: float = Field(default=0.1, alias="lambda")


class NewSection(OldSection):
    smoothing: Annotated[float, Neutral(0.0)] = 0.2


class OldRecipe(BaseConfig):
    seed: int = 0
    section: OldSection = OldSection()


class NewRecipe(BaseConfig):
    seed: int = 0
    section: NewSection = NewSection(smoothing=0.0)
    added_section: Annotated[OldSection, Neutral(OldSection())] = OldSection()


def test_model_has_the_key_of_its_serialized_fields():
    assert compute_cache_key(OldRecipe()) == compute_cache_key({"seed": 0, "section": {"lambda": 0.1}})


def test_neutral_value_changes_no_key():
    assert compute_cache_key(NewSection(smoothing=0.0)) == compute_cache_key(OldSection())
    assert compute_cache_key(NewRecipe()) == compute_cache_key(OldRecipe())
    assert compute_cache_key([{"recipe": NewRecipe()}]) == compute_cache_key([{"recipe": OldRecipe()}])


def test_other_value_changes_the_key_even_if_it_is_the_default():
    assert compute_cache_key(NewSection()) != compute_cache_key(OldSection())
    assert compute_cache_key(NewRecipe(section=NewSection())) != compute_cache_key(OldRecipe())
    assert compute_cache_key(NewRecipe(added_section={"lambda": 0.5})) != compute_cache_key(OldRecipe())


def test_check_format_accepts_older_versions_and_refuses_newer():
    check_format(1, 2, "sample")
    check_format(2, 2, "sample")
    with pytest.raises(CaptionryError, match=r"sample has format version 3.*Upgrade"):
        check_format(3, 2, "sample")


@pytest.mark.parametrize("version", [None, 0, "1"])
def test_check_format_refuses_invalid_version(version):
    with pytest.raises(CaptionryError, match="damaged"):
        check_format(version, 2, "sample")


def test_neutral_values_are_the_defaults():
    """A stored recipe omits neutral settings, so it is read with their defaults."""
    sections = [Recipe, *(type(value) for _, value in Recipe() if isinstance(value, BaseModel))]
    fields = [field for section in sections for field in section.model_fields.values()]
    marked = [(field.default, mark.value) for field in fields for mark in field.metadata if isinstance(mark, Neutral)]
    assert marked
    assert all(default == neutral for default, neutral in marked)
