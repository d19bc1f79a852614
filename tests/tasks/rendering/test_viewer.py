"""`view`, in a real browser."""

import io
import json
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import raytrain_jobs
from raytrain_jobs import InputError
from tests.support import COMMAND, clean_environment, free_port, train_until, wait_for

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def seen(page):
    """The part of the page left of the panel."""
    return np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)[:, :420]


def share_of(pixels, colour):
    return (abs(pixels - colour).max(axis=2) < 50).mean()


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_shows_the_scene_and_its_cameras_and_follows_the_training(tiny_job, tmp_path):
    job, port = tiny_job("splats") | {"train": {"steps": 200}}, free_port()
    train_until(100, job)
    command = [
        *COMMAND,
        "view",
        str(tmp_path / "runs/splats"),
        "run.cpus=1",
        "--port",
        str(port),
        "--no-browser",
        "--json",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as server, sync_playwright() as driver:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in server.stderr)
            assert [one.laddr.ip for one in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]
            page = driver.chromium.launch(executable_path=BROWSER, args=FLAGS).new_page()
            requests = []
            page.on("request", lambda request: requests.append(request.url))
            page.set_viewport_size({"width": 780, "height": 240})
            page.goto(f"http://127.0.0.1:{port}")
            expect(status := page.locator("input[disabled]")).to_have_value("step 100", timeout=60_000)
            page.add_style_tag(content="[role=alert] {display: none}")  # viser's notice of WebGL without a GPU
            red, orange = (170, 50, 40), (255, 120, 0)  # the large ball, and the cameras
            wait_for(lambda: share_of(seen(page), red) > 0.01 and share_of(seen(page), orange) > 0, 60)
            page.get_by_role("checkbox").click()
            wait_for(lambda: share_of(seen(page), orange) == 0, 60)

            time.sleep(1)
            before = seen(page)
            page.mouse.move(100, 120)
            page.mouse.down()
            page.mouse.move(190, 120, steps=2)
            page.mouse.up()
            wait_for(lambda: (abs(seen(page) - before).max(axis=2) > 80).mean() > 0.01, 60)

            psnr = raytrain_jobs.train(job).metrics["psnr"]
            expect(status).to_have_value(f"step 200, psnr {psnr:.4g}", timeout=60_000)
            assert {url.split("/")[2] for url in requests if url.startswith("http")} == {f"127.0.0.1:{port}"}
            server.send_signal(signal.SIGTERM)  # as Ctrl-C, which a shell has its background jobs ignore
            assert json.loads(server.communicate(timeout=60)[0])["step"] == 200
            assert server.returncode == 0
        finally:
            server.kill()


def test_what_cannot_be_shown_is_refused(trained, tmp_path):
    for run, options, sentence in [
        (trained("custom"), {}, "view is for rendering runs"),
        (tmp_path / "missing", {}, "is not a folder"),
        (trained("splats"), {"port": 70000}, "give one from 1 to 65535"),
        (trained("splats"), {"weights": "first"}, "must be best or last"),
    ]:
        with pytest.raises(InputError, match=sentence):
            raytrain_jobs.view(run, no_browser=True, **options)
