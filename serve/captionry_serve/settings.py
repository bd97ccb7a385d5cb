"""The settings of a server, from the command line or a Serve config file. docs/serving.md describes the keys."""

import hashlib
import ipaddress
import os
from typing import Annotated, Self

from pydantic import Field, model_validator

from captionry.config.sections import BaseConfig, PositiveInt
from captionry.utils.errors import CaptionryError

API_KEY_VARIABLE = "CAPTIONRY_API_KEY"
MAX_MODEL_NAME_LENGTH = 100
_MIN_API_KEY_LENGTH = 16

ModelName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=MAX_MODEL_NAME_LENGTH)]


class AccessSettings(BaseConfig):
    """Only the hash of the API key is a setting, because Ray's dashboard displays settings."""

    api_key_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    no_auth: bool = False

    def with_key_from_environment(self) -> Self:
        """Return a copy with the hash of `CAPTIONRY_API_KEY`, unless `api_key_sha256` is set or the variable is not."""
        api_key = os.environ.get(API_KEY_VARIABLE)
        if self.api_key_sha256 or api_key is None:
            return self
        api_key = api_key.strip()
        if len(api_key) < _MIN_API_KEY_LENGTH or not api_key.isascii():
            raise CaptionryError(
                f"{API_KEY_VARIABLE} must have at least {_MIN_API_KEY_LENGTH} characters, all ASCII. "
                "Generate a key with: openssl rand -hex 24"
            )
        return self.model_copy(update={"api_key_sha256": hash_api_key(api_key)})

    def validate_host(self, host: str) -> None:
        """Raise `CaptionryError` if `host` is not loopback and there is neither an API key nor `no_auth`."""
        if not (self.api_key_sha256 or self.no_auth or is_loopback(host)):
            raise CaptionryError(
                f"On {host}, other machines can reach the server. Set {API_KEY_VARIABLE}, listen on 127.0.0.1, or "
                "disable authentication with --no-auth (in a Serve config file: no_auth: true)."
            )


class ServerSettings(AccessSettings):
    models: Annotated[dict[ModelName, str | Annotated[list[str], Field(min_length=1)]], Field(min_length=1)]
    encoders: list[str] = Field(default_factory=list)
    cpus: Annotated[float, Field(ge=0.01)] = 1
    gpus: Annotated[float, Field(ge=0, le=1)] = 0
    threads: PositiveInt | None = None
    min_replicas: Annotated[int, Field(ge=0)] = 1
    max_replicas: PositiveInt | None = None
    scale_down_seconds: Annotated[float, Field(ge=0)] = 120
    gateways: PositiveInt = 1

    @model_validator(mode="after")
    def _validate_replica_range(self) -> Self:
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas={self.max_replicas} is less than min_replicas={self.min_replicas}.")
        return self


def hash_api_key(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
