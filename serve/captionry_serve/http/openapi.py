"""The OpenAPI description of an upload. FastAPI cannot infer it for a route that accepts three content types."""

from typing import Any

from captionry.config.sections import CaptionOptions
from captionry_serve.limits import MAX_REQUEST_IMAGES

_OPTION_DESCRIPTIONS = {
    "model": "A name from /models",
    "method": "beam_size and length_penalty imply beam; temperature and seed imply sample",
    "beam_size": "Raised to n if it is less than n",
    "length_penalty": "Higher values give longer captions in beam search",
    "temperature": "Higher values give more diverse samples",
    "seed": "The same image and seed always give the same samples",
    "rerank": "For a text-guided model: decode with every guidance caption",
    "max_length": "The maximum number of words",
    "n": "The maximum number of captions for each image",
}
# Defaults are omitted, because they depend on the model.
_OPTION_SCHEMAS = {"model": {"type": "string"}} | {
    name: {key: value for key, value in schema.items() if key not in ("default", "title")}
    for name, schema in CaptionOptions.model_json_schema()["properties"].items()
}
_FILE_SCHEMA = {"type": "string", "format": "binary"}


def _describe_image_fields(image_schema: dict[str, str]) -> dict[str, Any]:
    list_schema = {"type": "array", "items": image_schema, "maxItems": MAX_REQUEST_IMAGES}
    return {"schema": {"type": "object", "properties": {"image": image_schema, "images": list_schema}}}


UPLOAD_PARAMETERS = [
    {"name": name, "in": "query", "description": _OPTION_DESCRIPTIONS[name], "schema": schema}
    for name, schema in _OPTION_SCHEMAS.items()
]
UPLOAD_BODY = {
    "required": True,
    "description": "Options may also be form fields or JSON keys.",
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": _describe_image_fields(_FILE_SCHEMA),
        "application/json": _describe_image_fields({"type": "string", "contentEncoding": "base64"}),
    },
}
