"""Errors that the user can fix. Each message states the cause and the remedy."""


class CaptionryError(Exception):
    """The input or the configuration is invalid. The command line prints it without a traceback."""


class ImageError(CaptionryError):
    """One image cannot be used. The message gives the reason but not the image's name, which the caller knows."""


class DivergedError(CaptionryError):
    """Training produced NaN or infinity. A retry with the same settings would diverge again."""


class WriteError(CaptionryError):
    """A file could not be written. Its previous content is unchanged."""


class StorageError(CaptionryError):
    """A request to an object store failed after its retries. This says nothing about the requested file."""
