"""Load shedding and upload limits in the proxy."""

import time

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from captionry_serve.limits import MAX_REQUEST_BYTES, OVERLOAD_MESSAGE, RETRY_AFTER_SECONDS, for_proxy


async def echo_body_with_status(request):
    return JSONResponse({"error": (await request.body()).decode()}, int(request.query_params.get("status", 200)))


@pytest.fixture
def proxy():
    app = Starlette(routes=[Route("/{path}", echo_body_with_status, methods=["GET", "POST"])])
    for middleware in for_proxy():  # in Serve's order
        app = middleware.cls(app)
    with TestClient(app) as client:
        yield client


def test_overloaded_path_is_shed_until_retry_after_elapses(proxy, monkeypatch):
    proxy.post("/brief?status=503", content=OVERLOAD_MESSAGE)
    monkeypatch.setattr("captionry_serve.limits.RETRY_AFTER_SECONDS", 600)
    proxy.post("/caption?status=503", content=OVERLOAD_MESSAGE)
    response = proxy.post("/caption")
    assert (response.status_code, response.headers["retry-after"], response.json()) == (
        503,
        "1",
        {"error": OVERLOAD_MESSAGE},
    )
    assert (proxy.get("/caption").status_code, proxy.post("/other").status_code) == (200, 200)
    time.sleep(RETRY_AFTER_SECONDS + 0.1)
    assert proxy.post("/brief").status_code == 200


def test_other_errors_do_not_trigger_shedding(proxy):
    assert proxy.post("/caption?status=503", content="Another application is busy.").status_code == 503
    assert proxy.post("/caption?status=404", content=f"There is no model '{OVERLOAD_MESSAGE}'.").status_code == 404
    assert proxy.post("/caption", headers={"content-length": str(MAX_REQUEST_BYTES + 1)}).status_code == 413
    assert proxy.post("/caption").status_code == 200
