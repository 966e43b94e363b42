import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from rollyard.core.variables import MLFLOW_NO_TELEMETRY
from tests.e2e.command import Command, is_loopback, wait_for
from tests.e2e.conftest import HOSTILE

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
        "--window-size=2000,2600",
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


def test_a_sweeps_links_show_the_best_trial_first_with_its_curve_and_policy(
    tuned, browser, tmp_path
):
    printed = re.search(r"rollyard (dashboard .*)", tuned.stderr)[1]
    best = min(Path(tuned.json()["run_dir"], "trials.csv").read_text().splitlines()[1:]).split(",")[
        1
    ]
    dashboard = Command(*shlex.split(printed), cwd=tmp_path)
    try:
        ranked, curves, report = wait_for(lambda: re.findall(r"http\S+", dashboard.stdout), "links")
        assert all(link.partition("#")[2] in tuned.stderr for link in (ranked, curves, report))

        def find(selector):
            return wait_for(lambda: browser.find_elements(By.CSS_SELECTOR, selector), selector)

        def shows(*texts):
            return all(text in browser.find_element(By.TAG_NAME, "body").text for text in texts)

        browser.get(ranked)
        first = find("[row-index='0'] [col-id*='Run Name'] a")[0]
        assert first.text.startswith(f"{int(best):03} ")
        assert "lr=0.01" in first.text
        wait_for(lambda: shows("failed: ", "search/rank"), "the failed trials")
        page = first.get_attribute("href").partition("?")[0]
        for tab, texts in (("model-metrics", ["eval/return_mean"]), ("artifacts", ["policy"])):
            browser.get(f"{page}/{tab}?workflowType=machine_learning")
            wait_for(lambda texts=texts: shows(*texts), tab)
            if tab == "model-metrics":
                find(".scatterlayer path.js-line")
        browser.get(curves)
        wait_for(lambda: len(find(".scatterlayer path.js-line")) >= 4, "the trials' curves")
        browser.get(report)
        browser.switch_to.frame(find("iframe")[0])
        wait_for(lambda: shows("Tuning helped", "Ranked trials", HOSTILE), "the report")
        assert all(image.get_property("naturalWidth") for image in find("img"))
        wait_for(lambda: find("video")[0].get_property("videoWidth") == 32, "the video")
    finally:
        dashboard.process.send_signal(signal.SIGINT)
    dashboard.finish(130)


def test_the_printed_command_and_link_show_the_run_from_another_folder(
    cart_pole, browser, tmp_path
):
    printed = re.search(r"rollyard (dashboard .*)", cart_pole.stderr)[1]
    dashboard = Command(
        *shlex.split(printed),
        cwd=tmp_path,
        variables={"MLFLOW_DISABLE_TELEMETRY": "TRUE"},
        sockets=True,
    )
    try:
        link = wait_for(lambda: dashboard.stdout.strip(), "the link")
        assert link.partition("#")[2] in cart_pole.stderr

        def shows(*texts):
            return all(text in browser.find_element(By.TAG_NAME, "body").text for text in texts)

        browser.set_window_size(1500, 1000)
        browser.get(link)
        wait_for(
            lambda: shows("CartPole-v1", "eval/return_mean vs train/return_mean"), "the charts"
        )
        charts = wait_for(lambda: browser.find_elements(By.CLASS_NAME, "js-plotly-plot"), "a chart")
        first = min(charts, key=lambda chart: chart.rect["y"])
        wait_for(lambda: first.find_elements(By.CSS_SELECTOR, "path.js-line"), "the returns")
        drawn = browser.execute_script("return arguments[0].data.map(line => line.y)", first)
        curves = set(map(tuple, drawn))  # MLflow draws each twice
        assert len(curves) == 2
        assert all(max(curve) > 450 for curve in curves)
        assert first.rect["width"] > 750  # all that MLflow's two side panels leave
        run_id = cart_pole.json()["mlflow_run_id"]
        browser.get(f"{link.partition('?')[0]}/{run_id}/artifacts?workflowType=machine_learning")
        wait_for(lambda: shows("learning_curve.png", "policy", "experiment.yaml"), "the artifacts")

        dashboard.observe()
        assert dashboard.listening
        assert all(map(is_loopback, dashboard.listening | dashboard.peers))
        for _, variables in dashboard.started.values():
            assert MLFLOW_NO_TELEMETRY.items() <= variables.items()
    finally:
        dashboard.process.send_signal(signal.SIGINT)
    assert dashboard.finish(130).survivors() == []
