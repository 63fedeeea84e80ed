"""The wheel that `scripts/package` builds, on a machine that has none of the build's packages."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, history, need, output_of

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
# What every Linux has, and what Python's own modules link.
KEPT = re.compile(
    r"ld-linux|gconv|lib(c|m|dl|rt|util|pthread|resolv|stdc\+\+|gcc_s|z"
    r"|expat|ffi|bz2|lzma|uuid|ssl|crypto)\.so"
)


@pytest.mark.parametrize("worker_kind", ["native", "script"])
def test_it_trains_with_no_library_of_the_build_and_no_checkout(job, tmp_path, worker_kind):
    need("bwrap")
    wheels = sorted(ROOT.glob("build/wheels/*.whl"))
    if not wheels:
        pytest.skip("needs the wheels, which .ci/run and scripts/package build")
    if subprocess.run(["bwrap", "--dev-bind", "/", "/", "true"], check=False).returncode != 0:
        pytest.skip("bwrap cannot make namespaces here")
    pure, whole = wheels
    assert pure.name.endswith("-py3-none-any.whl")
    assert "-py3-none-manylinux_" in whole.name
    venv = tmp_path / "venv"
    output_of(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    output_of(*pip, "install", "--no-deps", "--no-index", whole)

    sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", "--clearenv"]
    sandbox += ["--bind", sysconfig.get_path("purelib"), tmp_path / "dependencies"]
    sandbox += ["--setenv", "PYTHONPATH", tmp_path / "dependencies", "--setenv", "HOME", tmp_path]
    sandbox += ["--tmpfs", ROOT, "--tmpfs", "/usr/local", "--tmpfs", LIBRARIES]
    for path in filter(lambda path: KEPT.match(path.name), LIBRARIES.iterdir()):
        sandbox += ["--ro-bind", path, path]
    (tmp_path / "dependencies").mkdir()
    output_of(*sandbox, venv / "bin/halfstep", "run", job, "--dir=run", "--workers=2", cwd=tmp_path)
    assert history(tmp_path / "run", "state")[-1]["state"] == "succeeded"
    if worker_kind == "script":
        output_of(*sandbox, venv / "bin/python", job, cwd=tmp_path)
        assert history(tmp_path / "runs/rhyme", "state")[-1]["state"] == "succeeded"
