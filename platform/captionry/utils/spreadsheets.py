"""Escaping the cells of CSV files."""

from typing import Any


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value
