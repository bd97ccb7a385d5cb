"""Parsing the images and options of a request: raw bytes, a multipart form, or JSON with base64."""

import asyncio
import binascii
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from pydantic_core import from_json
from starlette.datastructures import UploadFile

from captionry_serve.limits import MAX_REQUEST_IMAGES

_MAX_OPTION_COUNT = 16
_MAX_OPTION_LENGTH = 200
_MAX_JSON_VALUES = 1000  # a parsed value can take a hundred times its size in the body
_IMAGE_KEYS = ("image", "images", "inputs")


class Upload(NamedTuple):
    images: list[bytes]
    options: dict[str, Any]
    is_batch: bool  # the response is a list, even for one image


async def read_upload(request: Request) -> Upload:
    """Parse and validate the body. Options in the body override those in the query string."""
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type == "multipart/form-data":
        upload = await _parse_form(request)
    elif content_type == "application/json":
        upload = await asyncio.to_thread(_parse_json, await request.body())
    else:  # any other type is raw image data: `curl --data-binary` declares a URL-encoded form
        upload = Upload([await request.body()], options={}, is_batch=False)
    if not 1 <= len(upload.images) <= MAX_REQUEST_IMAGES:
        raise HTTPException(
            400, f"Expected 1 to {MAX_REQUEST_IMAGES} images; got {len(upload.images)}. Example: curl -F image=@a.jpg"
        )
    options = dict(request.query_params) | upload.options
    has_long_option = any(len(f"{name}{value}") > _MAX_OPTION_LENGTH for name, value in options.items())
    if len(options) > _MAX_OPTION_COUNT or has_long_option:
        raise HTTPException(
            422, f"Expected at most {_MAX_OPTION_COUNT} options, each of at most {_MAX_OPTION_LENGTH} characters."
        )
    return upload._replace(options=options)


async def _parse_form(request: Request) -> Upload:
    async with request.form(max_files=MAX_REQUEST_IMAGES, max_fields=_MAX_OPTION_COUNT) as form:
        files = [(name, value) for name, value in form.multi_items() if isinstance(value, UploadFile)]
        options = {name: value for name, value in form.items() if isinstance(value, str)}
        is_batch = len(files) > 1 or any(name == "images" for name, _ in files)
        return Upload([await file.read() for _, file in files], options, is_batch)


def _parse_json(body: bytes) -> Upload:
    delimiter_count = sum(map(body.count, b",[{"))
    if delimiter_count > _MAX_JSON_VALUES:
        raise HTTPException(400, f"The JSON has more than {_MAX_JSON_VALUES} values. Send each image as base64 text.")
    try:
        fields = from_json(body, cache_strings=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON ({error}).") from error
    image_keys = [key for key in _IMAGE_KEYS if key in fields] if isinstance(fields, dict) else []
    if len(image_keys) != 1:
        raise HTTPException(400, 'The JSON must be {"image": "BASE64"} or {"images": ["BASE64", ...]}.')
    image_field = fields.pop(image_keys[0])
    if isinstance(fields.get("parameters"), dict):  # Hugging Face's clients nest the options
        fields |= fields.pop("parameters")
    is_batch = isinstance(image_field, list)
    encoded_images = image_field if is_batch else [image_field]
    return Upload(list(map(_decode_base64, encoded_images)), fields, is_batch)


def _decode_base64(value: object) -> bytes:
    """Decode base64 text, which may be a data URL and may contain line breaks."""
    try:
        if not isinstance(value, str):
            raise ValueError(f"expected a string; got {type(value).__name__}")
        payload = value.partition(",")[2] if value.startswith("data:") else value
        return binascii.a2b_base64(payload.encode("ascii").translate(None, b"\r\n"), strict_mode=True)
    except ValueError as error:
        raise HTTPException(400, f"An image is not base64 ({error}). The server opens no URL or path.") from error
