"""The packed GPU check, unpacked elsewhere and run with the checkout out of sight."""

import re
import subprocess

import pytest
from harness import BIN, ROOT, need

PARTS = ["doctor", "quickstart", "suite", "nccl", "faults", "gpt2", "smollm2", "kernels"]
PYTORCH = BIN.parent / "pytorch"
# It takes the real one's flags, and reports a planted error as that would.
MOCK_SANITIZER = """\
#!/bin/sh
while case "$1" in --*) true ;; *) false ;; esac; do flags="$flags $1"; shift; done
case "$flags" in *--tool=memcheck*--error-exitcode=1*) ;; *) exit 2 ;; esac
"$@" || exit
[ -z "$PLANT" ] || { echo "========= Invalid __global__ read of size 4 bytes"; exit 1; }
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("another machine")
    pack = ["/usr/bin/python3", ROOT / "tests/bench/gpu_check/pack.py", BIN.parent, "check.tar.gz"]
    subprocess.run(pack, cwd=folder, check=True)
    assert (folder / "check.tar.gz").stat().st_size < 55 << 20
    subprocess.run(["tar", "xf", "check.tar.gz"], cwd=folder, check=True)
    return folder


@pytest.fixture
def check(unpacked, tmp_path):
    """Returns the exit status, each part's result, and the report, which stdout must equal."""
    need("bwrap")
    if subprocess.run(["bwrap", "--dev-bind", "/", "/", "true"], check=False).returncode != 0:
        pytest.skip("bwrap cannot make namespaces here")
    for name in ("tools", "pytorch"):
        (tmp_path / name).mkdir()

    def run(*flags, rehearse=True, with_pytorch=False, **variables):
        sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        if with_pytorch:
            sandbox += ["--bind", PYTORCH, tmp_path / "pytorch"]
        for hidden in (BIN.parent, ROOT, "/usr/share/games", "/usr/local"):
            sandbox += ["--tmpfs", hidden]
        path = f"{tmp_path}/tools:{tmp_path}/pytorch/bin:/usr/bin:/bin"
        command = [unpacked / "halfstep-gpu-check/gpu-check", "--report", "out/report.md"]
        command += ["--rehearse"] * rehearse + ["--part-seconds", "300", "--seconds", "800", *flags]
        done = subprocess.run(
            [*sandbox, *command],
            cwd=tmp_path,
            env={"PATH": path, **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        report = (tmp_path / "out/report.md").read_text()
        assert done.stdout.startswith(report), done.stderr
        results = dict(re.findall(r"^\| (\w+) \| ([^|]+) \| \d+ \|$", report, re.MULTILINE))
        return done.returncode, results, report

    return run


def test_a_rehearsal_on_one_card_passes_and_says_what_did_not_run(check):
    status, results, report = check(VIRTUAL_GPU_COUNT="1")
    assert results == dict.fromkeys(PARTS, "passed") | {
        "script": "not run",
        "sanitizer": "not run",
        "pytorch": "not run",
    }, report
    assert status == 0
    assert "8 of 11 parts passed" in report
    for text in ("MatchTransformers/bart", "NCCL uses loopback", "A frozen peer", "| Norm |"):
        assert text in report


def test_a_part_that_is_named_and_cannot_run_is_no_success(check):
    status, results, report = check("--part", "sanitizer")
    assert (status, results) == (1, {"sanitizer": "not run"})
    assert "compute-sanitizer is not installed" in report


@pytest.mark.parametrize(("plant", "result"), [("", "passed"), ("1", "FAILED")])
def test_the_suite_runs_under_a_sanitizer_whose_findings_show(check, tmp_path, plant, result):
    (tmp_path / "tools/compute-sanitizer").write_text(MOCK_SANITIZER)
    (tmp_path / "tools/compute-sanitizer").chmod(0o755)
    _, results, report = check("--part", "sanitizer", PLANT=plant)
    assert results == {"sanitizer": result}
    assert ("Invalid __global__ read" in report) == bool(plant)


def test_pytorch_and_the_pytorch_worker_are_timed(check):
    if not PYTORCH.exists():
        pytest.skip("needs build/pytorch, which .ci/run and scripts/test --with-pytorch install")
    _, results, report = check("--part", "pytorch", "--part", "script", with_pytorch=True)
    assert results == {"pytorch": "passed", "script": "passed"}, report
    assert re.search(r"GradScaler`: [\d.]+ ms a step", report)
    assert re.search(r"eager: [\d,]+ tokens a second", report)


def test_pytorchs_own_error_shows(check, tmp_path):
    (tmp_path / "tools/torch.py").write_text("raise RuntimeError('no kernel image')")
    _, results, report = check("--part", "pytorch", PYTHONPATH=str(tmp_path / "tools"))
    assert results == {"pytorch": "FAILED"}
    assert "RuntimeError: no kernel image" in report


def test_each_failure_shows_its_cause_and_the_later_parts_still_run(check):
    status, results, report = check(VIRTUAL_GPU_BROKEN="1")
    assert status == 1
    assert [results[part] for part in PARTS] == ["FAILED"] * len(PARTS)
    for section in report.split("\n## ")[1 : len(PARTS) + 1]:
        assert "unsupported display driver" in section


def test_without_nccl_in_use_its_parts_fail(check):
    _, results, report = check("--part", "nccl", VIRTUAL_GPU_NCCL_VERSION="22000")
    assert results == {"nccl": "FAILED"}
    assert "NCCL 2.20.0 is too old" in report


def test_a_part_is_stopped_at_its_limit_and_the_check_at_its_own(check):
    parts = ["--part", "doctor", "--part", "nccl"]
    status, results, _ = check(*parts, "--part-seconds", "0.01")
    assert (status, set(results.values())) == (1, {"FAILED, at its time limit"})
    status, results, _ = check(*parts, "--seconds", "0.01")
    assert (status, results["nccl"]) == (1, "not run, since the check's time was up")
