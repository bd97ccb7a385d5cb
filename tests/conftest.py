import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.servers import s3_server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share slow fixtures stay in one process. The library's files go to whichever is free."""
    for item in items:
        group = "jobs" if {"jobs", "serve"} & {*item.path.relative_to(Path(__file__).parent).parts} else item.path.stem
        item.add_marker(pytest.mark.xdist_group("demo" if "demo" in item.fixturenames else group))


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    """No test touches the user's store, exported encoders or cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTIONRY_STORE", str(tmp_path_factory.mktemp("store")))
        patch.setenv("HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("exports")))
        patch.setattr(constants, "HF_ASSETS_CACHE", os.environ["HF_ASSETS_CACHE"])
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CAPTIONRY_TEST_DATA")
    if not directory:
        pytest.skip("CAPTIONRY_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def browser():
    """A page of a phone's size."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as chromium:
        yield chromium.new_page(viewport={"width": 375, "height": 700})


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The credentials are in the environment from here on."""
    with s3_server(tmp_path_factory.mktemp("s3")) as env:
        yield env


pytest_plugins = ["support.fixtures"]
