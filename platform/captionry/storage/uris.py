"""Parsing and validating local paths and URIs."""

import os
import re
import urllib.parse

import pyarrow as pa
from pyarrow import fs

from captionry.storage import s3
from captionry.storage.local_files import replace_invalid_utf8
from captionry.utils.errors import CaptionryError


def resolve_local_path(path: str) -> str:
    """Return the absolute path, with `~` expanded."""
    return _require_utf8(os.path.abspath(os.path.expanduser(path)))


def parse_uri(uri: str) -> tuple[fs.FileSystem, str, str]:
    """Return the file system, the path, and the scheme with its `://`. A file:// URI has an empty scheme."""
    scheme, _, remainder = _require_utf8(uri).partition("://")
    authority, slash, key = remainder.partition("/")
    # An object's key is literal, as in the AWS CLI. Only a file:// URI has percent escapes.
    quoted_key = urllib.parse.quote(key, safe="/%" if scheme == "file" else "/")
    try:
        filesystem, path = fs.FileSystem.from_uri(f"{scheme}://{authority}{slash}{quoted_key}")
    except (pa.ArrowException, OSError, ImportError) as error:
        raise CaptionryError(f"Cannot open {uri} ({error}). Check the URI, or use a local directory.") from error
    if isinstance(filesystem, fs.S3FileSystem):
        filesystem = s3.add_retries(filesystem)
    return filesystem, path.rstrip("/"), "" if scheme == "file" else f"{scheme}://"


def refuse_credentials(uri: str) -> None:
    """Raise if `uri` has credentials or query options, because URIs appear in logs, job lists and reports."""
    scheme, _, remainder = uri.partition("://")
    if re.match(r"[^/:]*:.*@|[^?]*\?\w+=", remainder):
        raise CaptionryError(
            f"Specify this {scheme}:// URI without credentials or query options. Set them in environment variables, "
            "such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


def _require_utf8(path: str) -> str:
    printable_path = replace_invalid_utf8(path)
    if printable_path != path:
        raise CaptionryError(f"The path {printable_path} is not valid UTF-8. Rename the file or directory.")
    return path
