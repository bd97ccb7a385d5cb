"""Checking the version of a stored file."""

from captionry.utils.errors import CaptionryError


def check_format(version: object, max_version: int, source: str) -> None:
    """Accept every format version from 1 to `max_version`. The caller migrates older versions."""
    if not isinstance(version, int) or version < 1:
        raise CaptionryError(f"{source} is damaged: format_version must be a positive integer; got {version!r}.")
    if version > max_version:
        raise CaptionryError(
            f"{source} has format version {version}, and this release reads up to version {max_version}. "
            "Upgrade Captionry."
        )
