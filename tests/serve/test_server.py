"""The server over HTTP, with two small models."""

import base64
import itertools
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from captionry import Captioner, CaptionryError
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.serve import assign_model_names, deploy, serving
from captionry_serve.limits import MAX_REQUEST_BYTES, MAX_REQUEST_IMAGES
from support.clients import Load, begin_upload, metric, replicas, run_server, wait_until
from support.factories import encode_image
from support.listeners import assert_loopback_only, list_listeners


@pytest.fixture(scope="module")
def server(toy_models, tmp_path_factory):
    """The command and its client. The first model's directory is deleted after the server has started."""
    first = shutil.copytree(toy_models.first, tmp_path_factory.mktemp("runs") / "first")
    with run_server(first, toy_models.second) as (command, client):
        shutil.rmtree(first)
        yield command, client


@pytest.fixture
def client(server):
    return server[1]


@pytest.fixture
def command(server):
    return server[0]


def encode_base64(data):
    return base64.b64encode(data).decode()


def test_server_listens_on_loopback_only(command):
    listeners = list_listeners(command)
    assert_loopback_only(listeners, "ServeReplica:captionry:Gateway", "ServeReplica:captionry:Replica", "ProxyActor")


def test_all_upload_encodings_get_same_response(client, toy_models):
    photo = toy_models.photos[0]
    captioner = Captioner.load(toy_models.first)
    (best,) = captioner.best(photo, 1)
    expected = {"caption": best.caption, "log_probability": pytest.approx(best.log_probability, abs=1e-4)}
    expected["confidence"] = best.confidence
    expected |= {"model": "first", "version": captioner.model.version, "alternatives": []}
    for request_arguments in (
        {"content": photo},
        {"content": iter([photo[:99], photo[99:]]), "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"files": {"anything": photo}},
        {"json": {"image": encode_base64(photo)}},
        {"json": {"image": f"data:image/jpeg;base64,{base64.encodebytes(photo).decode()}"}},
    ):
        assert client.post("/caption", **request_arguments).json() == expected
    assert client.post("/caption", files={"images": photo}).json() == {"results": [expected]}


def test_invalid_image_does_not_affect_other_images_in_request(client, toy_models):
    images = [toy_models.photos[1], b"text", toy_models.photos[2]]
    for request_arguments in (
        {"files": [("image", image) for image in images], "data": {"model": "second"}},
        {"json": {"images": list(map(encode_base64, images)), "model": "second"}},
    ):
        first, invalid, last = client.post("/caption", **request_arguments).json()["results"]
        assert [first["caption"], last["caption"]] == toy_models.captions["second"][1:3]
        assert "not an image" in invalid["error"]


def test_batched_requests_keep_their_model_options_and_errors(client, toy_models):
    captioners = {directory.name: Captioner.load(directory) for directory in (toy_models.first, toy_models.second)}
    option_sets = [
        {},
        {"beam_size": 5, "length_penalty": 2},
        {"max_length": 2},
        {"temperature": 2, "seed": 3},
        {"n": 4},
    ]
    requests = list(itertools.product(toy_models.photos[:4], captioners, option_sets))

    def request_captions(request):
        photo, name, options = request
        assert client.post("/caption", content=photo[:900]).status_code == 400
        response = client.post("/caption", content=photo, params=options | {"model": name}).json()
        return [candidate["caption"] for candidate in (response, *response["alternatives"])]

    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(request_captions, requests))
    expected = [
        [candidate.caption for candidate in captioners[name].best(photo, **{"n": 1} | options)]
        for photo, name, options in requests
    ]
    assert actual == expected
    assert len(actual[2][0].split()) <= 2
    assert len(actual[4]) == 4


@pytest.mark.parametrize(
    ("request_arguments", "status", "cause"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": encode_image(Image.new("1", (13_000, 12_000)), "PNG")}, 400, "more pixels than the limit"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "multipart"),
        ({"files": {"image": (None, "/etc/passwd")}}, 400, "got 0"),
        ({"files": [("image", b"x")] * (MAX_REQUEST_IMAGES + 1)}, 400, "Too many files"),
        ({"json": {"images": ["eA=="] * (MAX_REQUEST_IMAGES + 1)}}, 400, "Expected 1 to 32"),
        ({"json": {"image": "http://127.0.0.1/a.jpg"}}, 400, "opens no URL or path"),
        ({"json": {"image": 7}}, 400, "expected a string; got int"),
        ({"json": {"images": [[]] * 2000}}, 400, "more than 1000 values"),
        ({"json": []}, 400, "must be"),
        ({"content": b"{", "headers": {"content-type": "application/json"}}, 400, "not valid JSON"),
        ({"content": b"x", "params": {"model": "frist"}}, 404, "Did you mean 'first'"),
        ({"content": b"x", "params": {"beamsize": 2}}, 422, "Did you mean 'beam_size'"),
        ({"content": b"x", "params": {"beam_size": 65}}, 422, "less than or equal to 64"),
        ({"content": b"x", "params": {"temperature": "nan"}}, 422, "temperature"),
        ({"content": b"x", "params": {"rerank": True}}, 422, "text-guided"),
        ({"content": rb'{"image": "", "\ud83d": 1}', "headers": {"content-type": "application/json"}}, 400, "JSON"),
        ({"content": b"x", "headers": {"host": "elsewhere.example"}}, 403, "only as localhost"),
    ],
)
def test_invalid_request_gets_status_and_cause(client, request_arguments, status, cause):
    response = client.post("/caption", **request_arguments)
    assert response.status_code == status, response.text
    assert cause in response.json()["error"]


def test_oversized_upload_is_rejected_and_aborted_upload_is_released(client, toy_models):
    chunks = (bytes(2**20) for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    assert client.post("/caption", content=chunks).status_code == 413
    with begin_upload(client, MAX_REQUEST_BYTES + 1, 0) as connection:
        assert b" 413 " in connection.recv(100)
    for _ in range(5):  # the total exceeds the limit on in-flight bytes
        begin_upload(client, MAX_REQUEST_BYTES, MAX_REQUEST_BYTES - 1).close()
        wait_until(lambda: metric(client, "requests_in_hand") == 1)
    assert "not an image" in client.post("/caption", content=bytes(MAX_REQUEST_BYTES)).json()["error"]


def test_inference_client_gets_captions_and_token_is_not_logged(command, client, toy_models, tmp_path, monkeypatch):
    token = "hf_" + "Secret" * 5
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "photo.jpg").write_bytes(toy_models.photos[3])
    inference_client = InferenceClient(model=str(client.base_url.join("/models/second")), token=token)
    for image in (toy_models.photos[3], tmp_path / "photo.jpg", str(tmp_path / "photo.jpg")):
        assert inference_client.image_to_text(image).generated_text == toy_models.captions["second"][3]
    with pytest.raises(Exception, match="not an image"):
        inference_client.image_to_text(b"text")
    open_files = {Path(file.path) for process in command.processes() for file in process.open_files()}
    logs = [file for file in open_files if file.suffix in (".log", ".out", ".err")]
    assert any("proxy" in file.name for file in logs)
    assert not any(token.encode() in file.read_bytes() for file in logs)


def test_metadata_health_and_metrics_routes(client, toy_models):
    models = client.get("/models").json()["models"]
    assert [(model["name"], model["defaults"]["beam_size"]) for model in models] == [("first", 3), ("second", 3)]
    assert (client.get("/healthz").json(), client.get("/readyz").json()) == ({"status": "ok"}, {"replicas": 1})
    before = metric(client, "captions_total", version=models[1]["version"])
    client.post("/models/second", content=toy_models.photos[0])
    assert metric(client, "captions_total", version=models[1]["version"]) == before + 1
    assert metric(client, "request_seconds_count", route="/models/{name}") >= 1
    operation = client.get("/openapi.json").json()["paths"]["/caption"]["post"]
    assert {parameter["name"] for parameter in operation["parameters"]} == {"model", *models[0]["defaults"]}
    assert "length_penalty" in client.get("/docs").text


def test_overload_is_rejected_immediately_and_accepted_requests_complete(command, client, toy_models):
    photo = toy_models.photos[0]
    (replica,) = replicas(command)
    with ThreadPoolExecutor(150) as pool:
        replica.suspend()
        try:
            requests = [pool.submit(client.post, "/caption", content=photo) for _ in range(150)]
            rejected = next(as_completed(requests)).result()
            assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert client.get("/healthz").status_code == 200
        finally:
            replica.resume()
    responses = [request.result().json() for request in requests if request.result().status_code != 503]
    assert len(responses) >= 64
    assert {response["caption"] for response in responses} == {toy_models.captions["first"][0]}


def test_requests_are_retried_after_replica_death(command, client, toy_models):
    with Load(client, toy_models.photos, clients=8) as load:
        load.wait_for(20)
        replicas(command)[0].kill()
        wait_until(lambda: client.get("/readyz").status_code == 503)
        load.wait_for(40)
    load.assert_all_right(toy_models.captions)


def test_invalid_configuration_is_rejected_before_ray_starts(toy_models, monkeypatch, tmp_path):
    monkeypatch.setattr(Cluster, "connect", lambda _: pytest.fail("Ray was started."))

    def get_startup_error(model=toy_models.first, **options):
        with pytest.raises(CaptionryError) as raised, serving(model, **{"port": 0} | options):
            pass
        return str(raised.value)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in get_startup_error(port=listener.getsockname()[1])
    assert "other machines can reach" in get_startup_error(host="0.0.0.0")
    assert "less than min_replicas" in get_startup_error(min_replicas=3, max_replicas=2)
    assert "no model in" in get_startup_error(tmp_path)
    bundle = shutil.copytree(toy_models.first / "model", tmp_path / "copy")
    (bundle / "weights.safetensors").write_bytes(b"")
    assert "incomplete or damaged" in get_startup_error(bundle)
    assert "--encoder" in get_startup_error(encoders=tmp_path)
    with pytest.raises(CaptionryError, match="--address"):
        deploy(toy_models.first)
    with pytest.raises(CaptionryError, match="different names"):
        assign_model_names(["a/run", "b/run/model"])
    assert json.dumps(assign_model_names([["a/x y", "b/model"]])) == '{"x-y+b": ["a/x y", "b/model"]}'
    monkeypatch.setenv("CAPTIONRY_API_KEY", "")
    assert "at least 16 characters" in get_startup_error()
