"""A coordinator without tokens serves the account that started it, and names stay text."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BIN, FOR_EVER, Cluster, daemons, fetch, halfstep, sets, wait_for, wait_for_steps

STRANGER = 54321  # No account has this id.


@pytest.fixture
def stranger():
    """Runs a program as another account, and returns its result or, with `wait=False`, itself."""
    if os.geteuid() != 0:
        pytest.skip("only root can run a program as another account")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        for program in ("halfstep", "halfstep-worker"):
            shutil.copy(BIN / program, folder)

        def run(*arguments, program="halfstep", groups=(), wait=True):
            command = [Path(folder) / program, *map(str, arguments)]
            account = {"user": STRANGER, "group": STRANGER, "extra_groups": groups, "cwd": folder}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            start = subprocess.run if wait else subprocess.Popen
            return start(command, **account, **pipes)

        yield run


def test_another_account_can_do_nothing_with_a_run(job, folder, background, stranger):
    background("run", job, "--dir", folder, *sets(steps=FOR_EVER))
    wait_for_steps(folder, 1)
    there = ["--coordinator", daemons(folder)["coordinator"]["address"]]
    for command in (
        ["list"],
        ["pause", "job-1"],
        ["watch", "job-1"],
        ["ls"],
        ["cp", "volume:run.json", "."],
    ):
        result = stranger(*command, *there, groups=[os.getegid()])
        assert result.returncode == 1
        assert (
            f"only the account that started it, and this call is from uid {STRANGER}"
            in result.stdout
        )
    account = {"user": STRANGER, "group": STRANGER, "capture_output": True, "text": True}
    page = daemons(folder)["coordinator"]["web"]
    for path in ("", "api/overview"):
        reader = f"import http.client as h; c = h.HTTPConnection({page.split('/')[2]!r})"
        reader += f"; c.request('GET', '/{path}'); print(c.getresponse().status)"
        answer = subprocess.run(["/usr/bin/python3", "-c", reader], check=True, cwd="/", **account)
        assert answer.stdout == "403\n"
    worker = stranger(*there, "--device=cpu", program="halfstep-worker", wait=False)
    try:
        next(line for line in worker.stdout if "only the account that started it" in line)
    finally:
        worker.kill()
        worker.communicate()
    assert halfstep("workers", *there).stdout.count("ready") == 1


@pytest.mark.parametrize(
    ("flags", "member", "outsider"),
    [([], 1, 1), (["--group-writable"], 0, 1), (["--insecure"], 0, 0)],
)
def test_flags_admit_the_group_or_anyone(tmp_path, stranger, flags, member, outsider):
    cluster = Cluster(tmp_path, *flags)
    try:
        listing = ["list", "--coordinator", cluster.address]
        assert stranger(*listing, groups=[os.getegid()]).returncode == member
        assert stranger(*listing).returncode == outsider
    finally:
        cluster.close()


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_its_own_account_is_known_at_any_loopback_address(tmp_path, host):
    if host == "[::1]" and "00000001" not in Path("/proc/net/if_inet6").read_text():
        pytest.skip("this machine has no IPv6 loopback")
    cluster = Cluster(tmp_path, address=f"{host}:0")
    try:
        cluster.add_worker()
    finally:
        cluster.close()


def test_the_users_own_token_cache_is_closed_to_others(job, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("HALFSTEP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    halfstep("run", job, "--dir", folder)
    assert (tmp_path / "halfstep").stat().st_mode & 0o077 == 0


def test_a_name_cannot_turn_the_text_after_it_around(job, cluster):
    name = "safe\u202egpj.exe"
    metrics = cluster.add_worker("--device", "cpu", "--name", name)
    folder = cluster.submit_endless(job, *sets(name=name))
    texts = [cluster.call(*command).stdout for command in (["list"], ["workers"], ["status", name])]
    wait_for(lambda: "gpj" in fetch(f"http://{cluster.metrics}/metrics"))
    texts += [fetch(f"http://{address}/metrics") for address in (metrics, cluster.metrics)]
    texts += [path.read_text() for path in cluster.volume.glob("*.log")]
    assert all("gpj" in text for text in texts)
    assert not any("\u202e" in text for text in [*texts, (folder / "history.jsonl").read_text()])
