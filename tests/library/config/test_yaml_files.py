import pytest

from captionry import CaptionryError
from captionry.config import yaml_files
from captionry.recipe import load_recipe
from captionry.search.settings import load_search


def create_alias_levels(first_value, template, level_count, alias_count):
    lines = [f"k0: &a0 {first_value}"]
    for level in range(1, level_count):
        aliases = ", ".join([f"*a{level - 1}"] * alias_count)
        lines.append(f"k{level}: &a{level} {template % aliases}")
    return "\n".join(lines)


INVALID_DOCUMENTS = {
    "nested aliases": (create_alias_levels("x", "[%s]", 10, 9), "line 6: .*aliases expand"),
    "nested merge keys": (create_alias_levels("{x: 1}", "{<<: [%s]}", 7, 9), "line 6: .*aliases expand"),
    "long scalar aliases": (create_alias_levels("x" * 20_000, "[%s]", 2, 9), "line 2: .*aliases expand"),
    "nesting through aliases": (create_alias_levels("x", "[%s]", 60, 1), "line 50: .*nesting exceeds"),
    "recursive alias": ("a: 1\nmle: &a {x: *a}", r"line 2: .*alias \*a refers to a node that contains it"),
    "flow nesting": ("a: 1\nseed: " + "[" * 5000 + "]" * 5000, "line 2: .*nesting exceeds"),
    "block nesting": ("".join(" " * depth + "a:\n" for depth in range(600)), "line 50: .*nesting exceeds"),
    "date": ("a: 1\nseed: 2026-13-45", "line 2: .*'2026-13-45' is not a valid timestamp"),
    "timestamp tag": ("a: 1\nseed: !!timestamp x", "line 2: .*'x' is not a valid timestamp"),
    "bool tag": ("a: 1\nseed: !!bool x", "line 2: .*'x' is not a valid bool"),
    "empty int": ("a: 1\nseed: !!int ''", "line 2: .*'' is not a valid int"),
    "map tag": ("a: 1\nseed: !!map x", "line 2: .*expected a mapping"),
    "set tag": ("a: 1\nseed: !!set [x]", "line 2: .*expected a mapping"),
    "python tag": ("a: 1\nseed: !!python/name:int ''", "line 2: .*constructor for the tag"),
    "long integer": ("a: 1\nseed: 0x" + "f" * 5000, "line 2: .*is not a valid int"),
    "escape": ('a: 1\nseed: "\\UFFFFFFFF"', "line 2: this is not valid YAML"),
    "surrogate": ('a: 1\nseed: "\\ud800"', "line 2: .*is not a valid str"),
    "control character": ("a: 1\nseed: \x00", "line 2: .*unacceptable character"),
    "sequence key": ("a: 1\n[b]: 2", "line 2: .*a key must be a scalar"),
}


@pytest.mark.parametrize("load", [load_recipe, load_search])
@pytest.mark.parametrize("name", INVALID_DOCUMENTS)
def test_invalid_yaml_is_rejected_with_file_and_line(tmp_path, name, load):
    text, message = INVALID_DOCUMENTS[name]
    file = tmp_path / "x.yaml"
    file.write_text(text)
    with pytest.raises(CaptionryError, match=rf"x\.yaml, {message}"):
        load(file)


def test_anchors_and_merge_keys_are_resolved(tmp_path):
    file = tmp_path / "x.yaml"
    file.write_text("a: &a {x: &n 1, y: 2}\nb: {inner: &b {<<: *a, y: 3}}\nc: {<<: [*b, *a], z: *n}\n")
    expected = {"a": {"x": 1, "y": 2}, "b": {"inner": {"x": 1, "y": 3}}, "c": {"x": 1, "y": 3, "z": 1}}
    assert yaml_files.read_config_file(file) == expected


@pytest.mark.parametrize("parent", ['"a\\0b"', "~no-such-user/base.yaml"])
def test_invalid_extends_path_is_rejected(tmp_path, parent):
    file = tmp_path / "x.yaml"
    file.write_text(f"extends: {parent}")
    with pytest.raises(CaptionryError, match="is not a valid path of a recipe file"):
        load_recipe(file)
