"""Reading images in background threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from captionry.utils.errors import ImageError


def read_ahead[Source, Result](
    read: Callable[[Source], Result], sources: Iterable[Source], chunk_size: int, thread_count: int
) -> Iterator[tuple[list[ImageError | None], list[Result]]]:
    """Yield `(errors, results)` for each chunk of `sources`, while the next chunk is read in the background.

    `errors` has an `ImageError` or None for each source. `results` has a value for each source without an error.
    """

    def read_or_return_error(source: Source) -> Result | ImageError:
        try:
            return read(source)
        except ImageError as error:
            return error

    remaining = iter(sources)
    with ThreadPoolExecutor(thread_count) as pool:
        futures = deque(pool.submit(read_or_return_error, source) for source in itertools.islice(remaining, chunk_size))
        while futures:
            outcomes = [futures.popleft().result() for _ in range(len(futures))]
            futures.extend(
                pool.submit(read_or_return_error, source) for source in itertools.islice(remaining, chunk_size)
            )
            errors = [outcome if isinstance(outcome, ImageError) else None for outcome in outcomes]
            yield errors, [outcome for outcome in outcomes if not isinstance(outcome, ImageError)]
