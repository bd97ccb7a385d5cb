"""A server started from the command line, and clients that put load on it."""

import contextlib
import itertools
import re
import socket
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.commands import TIMEOUT_SECONDS, Command


def create_client(printed):
    url = re.search(r"Serving at (http://\S+)", printed)[1].replace("0.0.0.0", "127.0.0.1")
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False)


@contextlib.contextmanager
def run_server(*arguments, env=None):
    with Command("serve", *arguments, "--port", 0, env=env) as command:
        command.wait_for("until Ctrl-C")
        with create_client(command.stderr) as client:
            yield command, client
        command.press_ctrl_c()
        command.finish()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"captionry_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def replicas(*nodes):
    return [process for node in nodes for process in node.named("ServeReplica:captionry:Replica")]


def begin_upload(client, declared, sent):
    """The open socket."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), TIMEOUT_SECONDS)
    head = f"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared}\r\n\r\n"
    connection.sendall(head.encode() + bytes(sent))
    return connection


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Load:
    """Each client sends the next of `bodies` as soon as it has an answer. `answers` are (position, status, JSON)."""

    def __init__(self, client, bodies, clients):
        self.answers = []
        self._errors = []
        self._stop = threading.Event()

        def work(first):
            for number in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count(first)):
                try:
                    answer = client.post("/caption", content=bodies[number % len(bodies)])
                    self.answers.append((number % len(bodies), answer.status_code, answer.json()))
                except Exception as error:
                    self._errors.append(error)

        self._threads = [threading.Thread(target=work, args=[first], daemon=True) for first in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self._errors

    def wait_for(self, count):
        """That many more answers."""
        expected_count = len(self.answers) + count
        wait_until(lambda: len(self.answers) >= expected_count or self._errors)

    def assert_all_right(self, captions):
        """`captions` are by model, for each body."""
        assert [answer for answer in self.answers if answer[1] != 200] == []
        assert [body for index, _, body in self.answers if body["caption"] != captions[body["model"]][index]] == []
