import contextlib
import http.server
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import constants

from captionry import Captioner
from captionry.encoders.spec import resolve_encoder
from captionry.recipe import load_recipe
from support.commands import TIMEOUT_SECONDS, Command
from support.factories import build_noise_image, encode_image, write_bundles
from support.listeners import list_listeners
from support.trained_runs import build_trained_runs


@pytest.fixture(scope="session")
def toy_models(tmp_path_factory):
    """Two run directories, `first` and `second`; photos; and by model, the caption that each photo should get."""
    directories = write_bundles(tmp_path_factory.mktemp("models") / "encoder", "first", "second")
    photos = [encode_image(build_noise_image(200, 150, seed)) for seed in range(24)]
    captions = {directory.name: Captioner.load(directory).caption(photos) for directory in directories}
    assert min(len(set(model_captions)) for model_captions in captions.values()) >= 6
    return SimpleNamespace(first=directories[0], second=directories[1], photos=photos, captions=captions)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """One finished `captionry demo`, run with an empty home directory, and the observations made while it ran."""
    directory = tmp_path_factory.mktemp("demo")
    home = tmp_path_factory.mktemp("home")
    resolve_encoder(load_recipe("demo").encoder)
    requests = []
    listeners = set()
    programs = set()

    class Recorder(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return False

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_port}"
        env = {"HOME": str(home), "HF_HOME": constants.HF_HOME, "no_proxy": "127.0.0.1,localhost"}
        with Command("demo", cwd=directory, env=env | {"http_proxy": address, "https_proxy": address}) as command:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while command.process.poll() is None and time.monotonic() < deadline:
                for process in command.processes():
                    with contextlib.suppress(psutil.Error):
                        programs.add(" ".join(process.cmdline()))
                listeners |= list_listeners(command)
                time.sleep(1)
            command.finish()
        proxy.shutdown()
    out = directory / "captionry-demo"
    return SimpleNamespace(
        command=command,
        data=out / "data",
        store=out / "store",
        run=out / "run",
        home=home,
        requests=requests,
        listeners=listeners,
        programs=programs,
    )


@pytest.fixture(scope="session")
def trained_runs(tmp_path_factory):
    return build_trained_runs(tmp_path_factory.mktemp("trained-runs"))
