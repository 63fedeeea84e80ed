"""How fast the web page draws a job of a million steps, and what 20 open pages cost training."""

import argparse
import http.client
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
from browser import Browser, ask
from harness import FOR_EVER, ROOT, daemons, history, sets, start, wait_for, wait_for_steps

POLL_SECONDS = 2  # As in coordinator/web/static/main.js.
DRAWN = """
const done = arguments[0], main = document.querySelector('main');
const look = () =>
  ('loaded' in main.dataset ? done(performance.now()) : requestAnimationFrame(look));
look();
"""


def write_long_history(source, folder, steps):
    """Repeats a real attempt, with noise and one spike."""
    choose, attempt = random.Random(0), history(source, "attempt")[-1]
    folder.mkdir()
    with open(folder / "history.jsonl", "w") as file:
        file.write(json.dumps(history(source)[0]) + "\n")
        for step in range(1, steps + 1):
            loss = (
                9
                if step == steps * 2 // 3
                else 2 + 3 * math.exp(-5 * step / steps) + choose.random() / 10
            )
            file.write(json.dumps(attempt | {"step": step, "attempt": step, "loss": loss}) + "\n")


def time_drawing(folder, screenshot):
    began = time.monotonic()
    view = start("halfstep", "view", folder, "--json")
    browser = None
    try:
        page = json.loads(view.stdout.readline())["web"]
        size = (folder / "history.jsonl").stat().st_size / 1e6
        print(f"reading the history's {size:.0f} MB, once: {time.monotonic() - began:.2f} s")
        browser, times = Browser(), []
        for _ in range(7):
            browser.open(f"{page}#/jobs/{folder.name}")
            times.append(browser.driver.execute_async_script(DRAWN) / 1000)
        print(f"drawing the page: {statistics.median(times):.2f} s, at most {max(times):.2f}")
        points = ask(page, f"/api/jobs/{folder.name}/curves")[1]["points"]
        print(f"highest loss of {len(points)} points: {max(p['loss'][2] for p in points)}, of 9")
        if screenshot:
            browser.driver.save_screenshot(screenshot)
    finally:
        view.kill()
        if browser:
            browser.close()


def be_a_page(page, is_open, delay, statuses):
    """Makes the requests of an open page. Browsers would be on other machines."""
    connection = http.client.HTTPConnection(urlsplit(page).netloc)
    time.sleep(delay)
    while True:
        for path in ("/api/jobs/job-1", "/api/jobs/job-1/curves") if is_open.is_set() else ():
            connection.request("GET", path)
            response = connection.getresponse()
            statuses.append(response.status)
            response.read()
        time.sleep(POLL_SECONDS)


def time_readers(folder, pages, rounds):
    coordinator, is_open = daemons(folder)["coordinator"], threading.Event()
    statuses = []
    for number in range(pages):
        arguments = (coordinator["web"], is_open, POLL_SECONDS * number / pages, statuses)
        threading.Thread(target=be_a_page, args=arguments, daemon=True).start()

    def processor_seconds():
        fields = Path(f"/proc/{coordinator['pid']}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    windows = []
    for number in range(2 * rounds):
        is_open.set() if number % 2 else is_open.clear()
        began, used = time.time(), processor_seconds()
        time.sleep(POLL_SECONDS)
        windows.append((began, time.time(), processor_seconds() - used))
    is_open.clear()
    assert set(statuses) == {200}
    print(f"{len(statuses)} requests, of {2 * pages * rounds} that were due")
    ends = [line["time"] for line in history(folder, "attempt")]

    def step_seconds(window):
        inside = [end for end in ends if window[0] <= end < window[1]]
        return (inside[-1] - inside[0]) / (len(inside) - 1)

    ratios = [
        step_seconds(b) / step_seconds(a) for a, b in zip(windows[::2], windows[1::2], strict=True)
    ]
    error = statistics.stdev(ratios) / math.sqrt(rounds)
    print(
        f"a step with {pages} pages, over one without: {statistics.mean(ratios):.3f} ± {error:.3f}"
    )
    closed, opened = (sum(w[2] for w in windows[i::2]) / rounds / POLL_SECONDS for i in (0, 1))
    print(f"the coordinator's share of a core: {opened:.1%} with them, {closed:.1%} without")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--pages", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--screenshot", metavar="PNG")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        flags = sets(
            steps=FOR_EVER,
            validate__every_steps=0,
            checkpoint__every_steps=0,
            workers__audit_every_steps=0,
        )
        job = ROOT / "examples/fortunes.yaml"
        run = start(
            "halfstep",
            "run",
            job,
            "--dir",
            folder,
            "--workers",
            2,
            *flags,
            stdout=subprocess.DEVNULL,
        )
        try:
            wait_for(lambda: history(folder))
            wait_for_steps(folder, 600)
            time_readers(folder, options.pages, options.rounds)
        finally:
            run.kill()
            run.wait()
        write_long_history(folder, Path(scratch, "long"), options.steps)
        time_drawing(Path(scratch, "long"), options.screenshot)


if __name__ == "__main__":
    main()
