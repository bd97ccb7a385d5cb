"""YAML parsing with limits on nesting and alias expansion, and errors that name the line."""

from typing import Any, NamedTuple

import yaml
from yaml.reader import ReaderError

from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

MAX_DEPTH = 50
MAX_ALIAS_SIZE = 50_000  # nodes plus scalar characters that all aliases of a document may expand to

# PyYAML converts scalars with `int`, `chr`, `datetime` and dictionary lookups, and lets their exceptions propagate.
_CONVERSION_ERRORS = (ValueError, LookupError, AttributeError, TypeError, OverflowError)


def parse_yaml(text: str, source: str) -> dict[str, Any]:
    """Parse a document whose root is a mapping. Invalid input raises a `CaptionryError` that names `source`."""
    try:
        values = yaml.load(text, _BoundedLoader) or {}
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise CaptionryError(f"{source}, line {line_number}: this is not valid YAML ({error.problem}).") from error
    except ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise CaptionryError(
            f"{source}, line {line_number}: this is not valid YAML ({get_first_line(error)})."
        ) from error
    if not isinstance(values, dict):
        raise CaptionryError(f"{source} must be a mapping of keys and values; got {type(values).__name__}.")
    return values


class _Extent(NamedTuple):
    """The size and the height of a node with every alias in it expanded."""

    size: int
    height: int


class _BoundedLoader(yaml.SafeLoader):
    """Checks the node graph while it is composed, before merge keys or the caller expand any alias."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._alias_size = 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except _CONVERSION_ERRORS as error:
            raise _create_error(get_first_line(error), self.get_mark()) from error

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        self._depth += 1
        _validate_depth(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        else:
            _validate_unique_keys(node)
            self._extents[node] = self._measure_extent(node)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, int | str):
                str(value).encode()  # raises for a lone surrogate, and for an integer too long to format
        except _CONVERSION_ERRORS as error:
            description = repr(node.value[:80]) if isinstance(node, yaml.ScalarNode) else "this collection"
            type_name = node.tag.rpartition(":")[2]
            raise _create_error(f"{description} is not a valid {type_name}", node.start_mark) from error
        return value

    def _count_alias(self, node: yaml.Node, alias: yaml.AliasEvent) -> None:
        extent = self._extents.get(node)
        if extent is None:
            raise _create_error(f"the alias *{alias.anchor} refers to a node that contains it", alias.start_mark)
        _validate_depth(self._depth + extent.height, alias.start_mark)
        self._alias_size += extent.size
        if self._alias_size > MAX_ALIAS_SIZE:
            problem = f"aliases expand to more than the limit of {MAX_ALIAS_SIZE:,} nodes and characters"
            raise _create_error(problem, alias.start_mark)

    def _measure_extent(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(size=1 + len(node.value), height=1)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        size = 1 + sum(extent.size for extent in extents)
        height = 1 + max((extent.height for extent in extents), default=0)
        return _Extent(size, height)


def _validate_depth(depth: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise _create_error(f"nesting exceeds the limit of {MAX_DEPTH} levels", mark)


def _validate_unique_keys(node: yaml.Node) -> None:
    """Reject a duplicate key, which PyYAML would silently let replace the first."""
    if not isinstance(node, yaml.MappingNode):
        return
    keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _create_error(f"a key must be a scalar; got a {key.id}", key.start_mark)
        if key.value in keys:
            raise _create_error(f"'{key.value}' appears twice", key.start_mark)
        keys.add(key.value)


def _create_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
