"""Printing file names and captions inside rows of text."""

import re

# Control characters, Unicode's line and paragraph separators, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Write each character that could end a row or a cell as its Python escape, such as `\n` or `\t`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
