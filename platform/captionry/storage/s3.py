"""An S3 client that retries transient errors, in every process that it is sent to."""

from typing import Any

from pyarrow import fs

# The AWS SDK waits 25 ms * 2**n before retry n, so 10 retries span about 25 seconds. Its "standard" strategy is not
# used because the threads of one client share a retry quota, which a short outage exhausts.
MAX_RETRIES = 10


class RetryingS3FileSystem(fs.S3FileSystem):
    """A pickled `S3FileSystem` loses its retry strategy. This subclass restores it."""

    def __init__(self, options: dict[str, Any], max_retries: int) -> None:
        super().__init__(**options, retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=max_retries))
        self._arguments = (options, max_retries)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


def add_retries(filesystem: fs.S3FileSystem) -> RetryingS3FileSystem:
    """Return a client with the region and endpoint of `filesystem`, which Arrow exposes only as pickle state."""
    _, (options,) = filesystem.__reduce__()
    return RetryingS3FileSystem(options, MAX_RETRIES)


def is_request_error(error: OSError) -> bool:
    """Arrow raises a plain `OSError` for a failed request and for a corrupt Parquet file. Only the message differs."""
    return "AWS Error" in str(error) and not isinstance(error, FileNotFoundError)
