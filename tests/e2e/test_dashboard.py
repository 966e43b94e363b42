import os
import re
import shlex
import shutil
import signal

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from rollyard.offline import MLFLOW_OFFLINE
from tests.e2e.command import Command, is_loopback, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (
        "--headless",
        "--window-size=1500,2600",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_the_printed_command_and_link_show_the_run_from_another_folder(
    cart_pole, browser, tmp_path
):
    printed = re.search(r"rollyard (dashboard .*)", cart_pole.stderr)[1]
    dashboard = Command(
        *shlex.split(printed), cwd=tmp_path, variables={"MLFLOW_DISABLE_TELEMETRY": "TRUE"}
    )
    try:
        link = wait_for(lambda: dashboard.stdout.strip(), "the link")
        assert link.partition("#")[2] in cart_pole.stderr

        def shows(*texts):
            return all(text in browser.find_element(By.TAG_NAME, "body").text for text in texts)

        browser.get(link)
        wait_for(lambda: shows("CartPole-v1", "eval/return_mean"), "the charts")
        wait_for(
            lambda: browser.find_elements(By.CSS_SELECTOR, ".scatterlayer path.js-line"), "a curve"
        )
        browser.get(link.replace("model-metrics", "artifacts"))
        wait_for(lambda: shows("learning_curve.png", "policy", "experiment.yaml"), "the artifacts")

        dashboard.observe()
        assert dashboard.listening
        assert all(map(is_loopback, dashboard.listening | dashboard.peers))
        for _, variables in dashboard.started.values():
            assert MLFLOW_OFFLINE.items() <= variables.items()
    finally:
        dashboard.process.send_signal(signal.SIGINT)
    assert dashboard.finish(130).survivors() == []
