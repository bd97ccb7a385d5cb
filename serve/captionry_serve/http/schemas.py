"""The messages from replicas to the gateway, and the bodies of HTTP responses."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Field


class Caption(BaseModel):
    caption: str
    log_probability: float = Field(description="Natural logarithm, summed over the caption's tokens")
    confidence: float | None = Field(
        description="The probability that the caption is not among the model's worst quarter; null if not calibrated"
    )


class CaptionResponse(Caption):
    model: str
    version: str = Field(description="A hash of the model's files")
    alternatives: list[Caption] = Field(description="Up to n - 1 other captions")


class ErrorResponse(BaseModel):
    error: str = Field(description="The cause")


class BatchResponse(BaseModel):
    results: list[CaptionResponse | ErrorResponse] = Field(description="One result for each image, in request order")


class GeneratedText(BaseModel):
    generated_text: str


class ModelInfo(BaseModel):
    name: str
    version: str
    encoders: list[str]
    words: int = Field(description="The vocabulary size")
    defaults: dict[str, Any] = Field(description="The default decoding options")


class ModelList(BaseModel):
    models: list[ModelInfo] = Field(description="The first model is the default")


class RequestError(NamedTuple):
    """A replica returns this instead of raising, because Ray logs every exception with its traceback."""

    status: int
    detail: str


class ReplicaStatus(NamedTuple):
    running_count: int
    is_ready: bool  # a replica is running, or the deployment has scaled to zero
