"""The web page in Chromium, on a server that has an API key."""

import base64
import csv
import json
import secrets

import pytest
from playwright.sync_api import expect

from support.clients import run_server

API_KEY = secrets.token_hex(16)
DISPATCH_FILE_EVENT = """([type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], type + ".jpg"));
  const options = { bubbles: true, dataTransfer: files, clipboardData: files };
  document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""


@pytest.fixture(scope="module")
def client(toy_models):
    with run_server(toy_models.first, toy_models.second, env={"CAPTIONRY_API_KEY": API_KEY}) as (_, client):
        yield client


@pytest.fixture
def page(browser, client):
    """The page, after the API key has been entered with the keyboard."""
    requests = []
    errors = []
    browser.on("request", lambda request: requests.append(request.url))
    browser.on("pageerror", lambda error: errors.append(error))
    browser.on("filechooser", lambda _: None)  # interception starts asynchronously, and would race with a key press
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    browser.goto(str(client.base_url))
    for key, status in (("wrong", "requires an API key"), (API_KEY, "API key is invalid")):
        expect(browser.get_by_role("status")).to_contain_text(status)
        browser.get_by_label("API key").fill(key)
        browser.keyboard.press("Enter")
    expect(browser.get_by_role("button", name="Choose images")).to_be_focused()
    yield browser
    assert errors == []
    assert [url for url in requests if not url.removeprefix("blob:").startswith(str(client.base_url))] == []


def select_files(page, files):
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files([{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in files.items()])


def download_text(page, name):
    with page.expect_download() as download_info:
        page.get_by_role("button", name=name).press("Enter")
    return download_info.value.path().read_text("utf-8-sig")


def test_model_routes_require_api_key(client, toy_models):
    protected_routes = [("POST", "/caption"), ("POST", "/models/first"), ("GET", "/models"), ("GET", "/metrics")]
    for key, status in ((None, 401), (API_KEY[:-1], 401), (API_KEY, 200)):
        headers = {"host": "captions.example"} | ({"authorization": f"Bearer {key}"} if key else {})
        responses = [
            client.request(*route, content=toy_models.photos[0], headers=headers) for route in protected_routes
        ]
        assert [response.status_code for response in responses] == [status] * 4
    assert {client.get(path).status_code for path in ("/", "/docs", "/healthz", "/readyz")} == {200}


def test_page_uploads_compares_and_exports_images(page, toy_models):
    name = "=1+1<img src=x onerror=alert(1)>.jpg"
    first, second = toy_models.captions.values()
    select_files(page, {name: toy_models.photos[0], "notes.jpg": b"text"})
    for index, event_type in enumerate(("drop", "paste"), 1):
        page.evaluate(DISPATCH_FILE_EVENT, [event_type, base64.b64encode(toy_models.photos[index]).decode()])
    expect(page.get_by_role("status")).to_have_text("3 captions, 1 failed")
    expect(page.locator("figcaption")).to_have_text(["paste.jpg", "drop.jpg", name, "notes.jpg"])
    expect(page.locator(".text.error")).to_contain_text("not an image")

    page.get_by_label("Compare with").select_option("second")
    expect(page.get_by_role("status")).to_have_text("6 captions, 2 failed")
    card = page.locator(".card").nth(2)
    expect(card.locator(".text")).to_have_text([first[0], second[0]])
    expect(card.locator(".alternatives li")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]

    card.get_by_role("button").last.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == second[0]
    assert [row.get("caption") for row in json.loads(download_text(page, "Download JSON"))][4:6] == [
        first[1],
        second[1],
    ]
    rows = list(csv.DictReader(download_text(page, "Download CSV").splitlines()))
    assert (len(rows), rows[0]["image"]) == (8, f"'{name}")
    assert rows[0]["caption"].removeprefix("'") == first[0]
    assert {row["confidence"] for row in rows} == {""}  # null, because these models are not calibrated
    page.get_by_role("button", name="Clear").press("Enter")
    expect(page.locator(".card")).to_have_count(0)


def test_csv_contains_numeric_confidence(page, toy_models):
    response = {"caption": "a dog", "log_probability": -1.5, "confidence": 0, "model": "first", "alternatives": []}
    page.route("**/caption?*", lambda route: route.fulfill(json=response), times=1)
    select_files(page, {"a.jpg": toy_models.photos[0]})
    expect(page.get_by_role("status")).to_have_text("1 caption")
    (row,) = csv.DictReader(download_text(page, "Download CSV").splitlines())
    assert (row["log_probability"], row["confidence"]) == ("-1.5", "0")


def test_page_retries_after_overload_and_network_error(page, toy_models):
    page.route("**/caption?*", lambda route: route.abort(), times=1)
    page.route("**/caption?*", lambda route: route.fulfill(status=503, headers={"Retry-After": "2"}), times=1)
    select_files(page, {"a.jpg": toy_models.photos[0]})
    expect(page.locator(".text.waiting")).to_contain_text("busy")
    expect(page.locator(".text.error")).to_contain_text("cannot be reached")
    page.locator(".card").get_by_role("button", name="Try again").click()
    expect(page.locator(".text")).to_have_text(toy_models.captions["first"][0])
