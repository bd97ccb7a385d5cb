"""Load on a server. The clients share one thread, since they also share the server's cores."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple


class Reply(NamedTuple):
    number: int  # of the request
    status: int
    caption: str | None
    seconds: float


Send = Callable[[int, Any], Awaitable[None]]


def send_closed_loop(url: str, bodies: Iterable[Any], clients: int) -> list[Reply]:
    """Each client sends the next body once it has an answer."""
    remaining = enumerate(bodies)

    async def client(send: Send) -> None:
        for number, body in remaining:
            await send(number, body)

    return _run(url, lambda send: [client(send) for _ in range(clients)])


def send_at_rate(url: str, bodies: list[bytes], rate: float, seconds: float) -> list[Reply]:
    """This many a second, whatever the server does."""

    async def client(send: Send, number: int, body: bytes) -> None:
        await asyncio.sleep(number / rate)
        await send(number, body)

    requests = zip(range(round(rate * seconds)), itertools.cycle(bodies))
    return _run(url, lambda send: [client(send, *request) for request in requests])


def _run(url: str, clients: Callable[[Send], list[Awaitable[None]]]) -> list[Reply]:
    import aiohttp  # the suites for a GPU machine do without it

    replies: list[Reply] = []

    async def main() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def send(number: int, body: Any) -> None:
                started = time.perf_counter()
                async with session.post(f"{url}/caption", data=body) as response:
                    caption = (await response.json()).get("caption")
                replies.append(Reply(number, response.status, caption, time.perf_counter() - started))

            await asyncio.gather(*clients(send))

    asyncio.run(main())
    return replies
