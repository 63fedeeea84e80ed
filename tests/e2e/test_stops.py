"""However `halfstep run` is asked to stop, it loses no step that it has applied."""

import contextlib
import os
import pty
import random
import signal
import subprocess
import time

import pytest
from harness import (
    BIN,
    FOR_EVER,
    alive,
    applied_steps,
    both_workers,
    checkpoints,
    history,
    need,
    pids,
    sets,
    wait_for,
    wait_for_steps,
    warnings,
)

ENDLESS = sets(steps=FOR_EVER, checkpoint__every_steps=0, validate__every_steps=0)
LAYOUTS = {
    "alone": ["--workers", 1],
    "replicas": ["--workers", 2],
    "shards": ["--workers", 2, *sets(workers__shard_optimizer="true")],
    "stages": ["--workers", 2, *sets(workers__pipeline_stages=2)],
}


def assert_nothing_is_lost(folder):
    steps = applied_steps(folder)
    assert steps == list(range(1, len(steps) + 1)), warnings(folder)
    assert checkpoints(folder)[-1] == steps[-1], warnings(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@both_workers
def test_signals_to_any_of_its_processes_lose_no_step(job, folder, background, layout, worker_kind):
    if worker_kind == "script" and layout in ("shards", "stages"):
        pytest.skip("each worker of a script holds the whole model")
    choose = random.Random(layout)
    for _ in range(int(os.environ.get("HALFSTEP_STOPS", "16")) // len(LAYOUTS)):
        run = background("run", job, "--dir", folder, "--threads", 1, *ENDLESS, *LAYOUTS[layout])
        wait_for_steps(folder, choose.randint(1, 20))
        processes = [run.pid, *pids(folder)]
        victims = choose.sample(processes, choose.randint(1, len(processes)))
        for _ in range(choose.randint(1, 2)):
            for victim in victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, choose.choice([signal.SIGTERM, signal.SIGHUP]))
            time.sleep(choose.choice([0, 0.001, 0.05]))
        if run.pid not in victims:
            wait_for(lambda gone=victims: not set(gone) & set(pids(folder)))
            wait_for_steps(folder, 2)
            run.terminate()
        output = run.communicate(timeout=60)[0]
        assert run.returncode == 130, output
        assert_nothing_is_lost(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1, signal.SIGQUIT, signal.SIGALRM])
def test_one_request_that_arrives_as_two_signals_still_checkpoints(job, folder, background, number):
    run = background("run", job, "--dir", folder, *ENDLESS)
    wait_for_steps(folder, 5)
    worker = pids(folder)[1]
    os.kill(worker, signal.SIGSTOP)
    run.send_signal(number)
    wait_for(lambda: history(folder, "command"))
    run.send_signal(number)
    next(line for line in run.stdout if "press Ctrl-C again" in line)
    run.terminate()
    os.kill(worker, signal.SIGCONT)
    assert run.wait(60) == 130
    assert_nothing_is_lost(folder)


@both_workers
def test_a_deliberate_second_ctrl_c_does_not_wait(job, folder, background):
    run = background("run", job, "--dir", folder, *ENDLESS)
    wait_for_steps(folder, 5)
    os.kill(pids(folder)[1], signal.SIGSTOP)
    run.send_signal(signal.SIGINT)
    next(line for line in run.stdout if "press Ctrl-C again" in line)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert not checkpoints(folder)
    assert "no heartbeat" not in warnings(folder)


@both_workers
def test_a_terminal_that_closes_leaves_a_checkpoint(job, folder):
    terminal, inner = pty.openpty()
    command = [
        "setsid",
        "--ctty",
        "--wait",
        BIN / "halfstep",
        "run",
        job,
        "--dir",
        folder,
        *ENDLESS,
    ]
    with subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner) as run:
        os.close(inner)
        wait_for_steps(folder, 5)
        os.close(terminal)
    assert run.returncode == 130
    assert_nothing_is_lost(folder)


@pytest.mark.parametrize("spare_kibibytes", [0, 512])
@both_workers
def test_ctrl_c_on_a_full_disk_waits_for_room(job, folder, spare_kibibytes):
    need("unshare")
    folder.mkdir()
    mounted = f'mount -t tmpfs -o size=16m none {folder} && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh"]
    if subprocess.run([*command, "true"], check=False).returncode != 0:
        pytest.skip("a small file system cannot be mounted here")
    # The shell keeps the file system for as long as the test looks at it.
    script = '"$@" & echo $!; wait $!; echo "status $?"; read line'
    command += ["sh", "-c", script, "sh", BIN / "halfstep", "run", job, "--dir", folder, *ENDLESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, stderr=subprocess.STDOUT, **pipes) as shell:
        run = int(shell.stdout.readline())
        try:
            inside = folder.parents[-1] / f"proc/{shell.pid}/root" / folder.relative_to("/")
            wait_for_steps(inside, 5)
            space = os.statvfs(inside)
            with contextlib.suppress(OSError):
                size = space.f_bavail * space.f_bsize - (spare_kibibytes << 10)
                (inside / "filler").write_bytes(bytes(size))
            os.kill(run, signal.SIGINT)
            next(line for line in shell.stdout if "saved nowhere" in line)
            (inside / "filler").unlink()
            assert (
                next(line for line in shell.stdout if line.startswith("status")) == "status 130\n"
            )
            assert checkpoints(inside)[-1] == applied_steps(inside)[-1]
            assert not history(inside, "rollback")
        finally:
            if alive(run):
                os.kill(run, signal.SIGKILL)
