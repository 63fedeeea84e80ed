"""The web page: its routes in every role, and what a person sees in Chromium."""

import json
import shutil

import pytest
from browser import Browser, ask
from harness import FOR_EVER, daemons, halfstep, history, sets, wait_for, wait_for_steps

COMMANDS = ("checkpoint", "pause", "resume", "cancel")
MARKUP = "<img src=x onerror=window.ran=1><b>"
PAINTED = """
const [title, tone] = arguments;
const probe = document.createElement('canvas').getContext('2d');
probe.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(tone);
probe.fillRect(0, 0, 1, 1);
const wanted = probe.getImageData(0, 0, 1, 1).data;
const canvas = document.querySelector(`[data-chart="${title}"] canvas`);
if (!canvas) return false;
const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
return data.some((_, i) => i % 4 == 0 && data[i + 3] > 120 &&
                           [0, 1, 2].every((k) => Math.abs(data[i + k] - wanted[k]) < 6));
"""


@pytest.fixture
def browser():
    running = Browser()
    yield running
    running.close()


def test_every_route_in_every_role(team, job):
    team.hire()
    team.submit_endless(job, *team.acting_as("ana"))

    def status(path, method, holder):
        token = {"Authorization": f"Bearer {team.token(holder)}"} if holder else {}
        return ask(team.page, path, method, team.keys / "tls.crt", **token)[0]

    (team.keys / "stranger").write_text("0" * 32)
    refused = {None: 401, "stranger": 401, "worker": 403}
    readers = dict.fromkeys(("viewer", "submitter", "submitter.ana", "submitter.bo"), 200)
    for holder, expected in (refused | readers).items():
        assert status("/", "GET", holder) == status("/static/main.js", "GET", holder) == 200
        for path in ("overview", "jobs/job-1", "jobs/job-1/curves"):
            assert status(f"/api/{path}", "GET", holder) == expected, (holder, path)
    for command in COMMANDS:
        path = f"/api/jobs/job-1/{command}"
        for holder, expected in (refused | {"viewer": 403, "submitter.bo": 403}).items():
            assert status(path, "POST", holder) == expected, (holder, command)
        assert status(path, "GET", "submitter") == 404
    folder = team.volume / team.json("status", "job-1")["folder"]
    assert not history(folder, "command")
    for holder in ("submitter.ana", "submitter"):
        for command, state in zip(
            COMMANDS, ("running", "paused", "running", "cancelled"), strict=True
        ):
            assert status(f"/api/jobs/job-1/{command}", "POST", holder) == 200
            wait_for(lambda state=state: team.json("status", "job-1")["state"] == state)
        team.call("resume", "job-1")
        wait_for_steps(folder, 1)
    givers = [line["by"] for line in history(folder, "command")]
    assert givers == ["ana"] * 4 + ["submitter"] * 6
    assert status("/api/jobs/job-9", "GET", "viewer") == 404
    assert status("/api/jobs/job-1/curves?from=x", "GET", "viewer") == 400
    assert status("/static/../run.json", "GET", "viewer") == 404


def test_without_tokens_no_other_site_can_read_or_command(cluster, job):
    cluster.call("submit", job)
    own = cluster.page.rstrip("/")
    assert ask(cluster.page, "/api/overview", Origin=own, Sec_Fetch_Site="same-origin")[0] == 200
    assert ask(cluster.page, "/", Sec_Fetch_Site="cross-site")[0] == 200  # A link.
    for headers in (
        {"Host": "rebound.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "same-site"},
    ):
        assert ask(cluster.page, "/api/overview", **headers)[0] == 403
        assert (
            ask(cluster.page, "/api/jobs/job-1/cancel", "POST", X_Halfstep_Page="1", **headers)[0]
            == 403
        )
    assert ask(cluster.page, "/api/jobs/job-1/cancel", "POST")[0] == 403
    assert cluster.json("status", "job-1")["state"] == "queued"
    assert ask(cluster.page, "/api/jobs/job-1/cancel", "POST", X_Halfstep_Page="1")[0] == 200


def test_a_run_is_followed_and_steered_by_keyboard_and_its_text_stays_text(
    job, folder, background, browser
):
    drills = [{"fault": "spike", "attempts": [35], "factor": 30}]
    flags = sets(
        steps=FOR_EVER, name=json.dumps(MARKUP), drills=json.dumps(drills), validate__every_steps=20
    )
    flags += sets(sample=json.dumps({"prompts": ["<i>half"], "every_steps": 20, "tokens": 4}))
    with (job.parent / "said").open("w") as said:
        run = background("run", job, "--dir", folder, *flags, stdout=said)
    wait_for_steps(folder, 120)
    page = daemons(folder)["coordinator"]["web"]
    assert f"the page is at {page}\n" in (job.parent / "said").read_text()

    browser.open(page)
    browser.wait_for("worker-0")
    browser.activate(MARKUP)
    browser.wait_for("<i>half", '[aria-label="Samples"]')
    browser.activate("Pause")
    browser.wait_for("paused", ".badge")
    for text in ("transformer.h.1", "training", "n_embd: 32", "spike"):
        browser.wait_for(text)
    assert browser.text("main h1") == MARKUP
    assert browser.script("return [window.ran, document.querySelector('main :is(img, b, i)')]") == [
        None,
        None,
    ]
    for title in ("Loss", "Validation loss", "Loss scale", "Gradient norm", "Learning rate"):
        wait_for(lambda title=title: browser.script(PAINTED, title, "--accent"))
    assert browser.script(PAINTED, "Loss", "--bad")  # The spike's mark.

    last = history(folder, "attempt")[-1]["step"]
    browser.tab_to("Loss")
    readout = '[data-chart="Loss"] .readout'
    wait_for(lambda: browser.press(browser.keys.END) or f"step {last:,}:" in browser.text(readout))
    browser.press("+")
    browser.wait_for("Show all steps")

    background_colour = "return getComputedStyle(document.body).backgroundColor"
    browser.driver.find_element("id", "theme").send_keys("Light")
    light = browser.script(background_colour)
    browser.driver.find_element("id", "theme").send_keys(browser.keys.DOWN)
    assert browser.script(background_colour) != light
    wait_for(lambda: browser.script(PAINTED, "Loss", "--accent"))

    browser.activate("Resume")
    wait_for_steps(folder, 2)
    browser.wait_for("running", ".badge")
    assert browser.complaints() == []
    loaded = browser.script(
        "return performance.getEntriesByType('resource').map((one) => one.name)"
    )
    assert all(name.startswith(page) for name in loaded)
    browser.activate("Cancel")
    browser.activate("Cancel the job")
    assert run.wait(60) == 1
    assert history(folder, "state")[-1]["state"] == "cancelled"
    browser.wait_for("No answer from Halfstep")


def test_a_token_is_asked_for_and_only_an_owner_gets_the_buttons(team, job, browser):
    team.call("submit", job, *team.acting_as("ana"))
    browser.open(team.page + "#/jobs/job-1")
    browser.sign_in("0" * 32)
    browser.wait_for("does not know this token")
    for holder, may in (("viewer", False), ("submitter.bo", False), ("submitter.ana", True)):
        browser.sign_in(team.token(holder))
        browser.wait_for("queued", "main")
        assert ("Pause" in browser.text("main")) == may
        browser.activate("Sign out")
        assert "rhyme" not in browser.text()


def test_view_compares_finished_runs(job, tmp_path, background, browser):
    runs = tmp_path / "runs"
    halfstep("run", job, "--dir", runs / "slow", *sets(optimizer__lr=1e-4))
    halfstep("run", job, "--dir", runs / "fast, #2", *sets(name="fast"))
    shutil.rmtree(runs / "slow/state")
    page = json.loads(background("view", runs, "--json").stdout.readline())["web"]
    browser.open(page)
    browser.wait_for("12 of 12")
    for label in ("Compare fast (fast, #2)", "Compare rhyme (slow)"):
        browser.tab_to(label)
        browser.press(" ")
    browser.activate("Compare")
    for tone in ("--accent", "--warn"):
        wait_for(lambda tone=tone: browser.script(PAINTED, "Loss", tone))
    browser.activate("fast")
    browser.wait_for("n_embd: 32")
    assert "Resume" not in browser.text("main")
    assert browser.complaints() == []
    assert ask(page, "/api/jobs/slow/resume", "POST", X_Halfstep_Page="1")[0] == 409
    assert "no run folder" in halfstep("view", runs / "slow/model", status=2).stderr
