"""Starts the real programs, and reads what they leave."""

import hashlib
import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("HALFSTEP_BIN", ROOT / "build/bin"))
FOR_EVER = 10**9
FIXTURES = ROOT / "tests/fixtures"
# Runs a test again with a PyTorch script as its `job`, and that script's processes as its workers.
both_workers = pytest.mark.parametrize("worker_kind", ["native", "script"])


def start(program, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([BIN / program, *map(str, arguments)], **options)


def halfstep(*arguments, status=0, **options):
    result = subprocess.run(
        [BIN / "halfstep", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=float(os.environ.get("HALFSTEP_TEST_TIMEOUT", "300")),
        check=False,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def sets(**settings):
    """sets(optimizer__lr=1) is --set optimizer.lr=1."""
    pairs = [("--set", f"{key.replace('__', '.')}={value}") for key, value in settings.items()]
    return [word for pair in pairs for word in pair]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def history(folder, event=None):
    path = folder / "history.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if event in (None, line["event"])]


def last_step(folder):
    attempts = history(folder, "attempt")
    return attempts[-1]["step"] if attempts else 0


def daemons(folder):
    return json.loads((folder / "run.json").read_text())


def pids(folder):
    run = daemons(folder)
    return [run["coordinator"]["pid"], *(worker["pid"] for worker in run["workers"])]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def applied_steps(folder):
    return [a["step"] for a in history(folder, "attempt") if a["verdict"] == "apply"]


def warnings(folder):
    return "\n".join(line["message"] for line in history(folder, "warning"))


def wait_for_steps(folder, count, workers=None):
    """Until the job has made that many more attempts, the last with that many workers."""
    goal = len(history(folder, "attempt")) + count

    def reached():
        attempts = history(folder, "attempt")
        return len(attempts) >= goal and workers in (None, attempts[-1]["workers"])

    wait_for(reached)


def wreak_havoc(folder, blows, most_steps_between):
    """Kills a run's daemons, one at a time. Every fourth it first freezes until that is noticed."""
    choose = random.Random(os.environ.get("HALFSTEP_SEED", "0"))
    for blow in range(blows):
        wait_for_steps(folder, choose.randint(1, most_steps_between), len(pids(folder)) - 1)
        coordinator, *workers = pids(folder)
        if blow % 4 == 1:
            frozen, silences = choose.choice(workers), warnings(folder).count("no heartbeat")
            os.kill(frozen, signal.SIGSTOP)
            wait_for(lambda seen=silences: warnings(folder).count("no heartbeat") > seen)
            os.kill(frozen, signal.SIGCONT)
        victim = coordinator if blow % 3 == 0 else choose.choice(workers)
        if blow % 4 == 1:
            wait_for_steps(folder, 2, len(workers))
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda victim=victim: victim not in pids(folder))
        wait_for_steps(folder, 1)


def partial(path):
    """Where a copy to that path gathers."""
    name = hashlib.sha256(path.name.encode()).hexdigest()[:16]
    return path.with_name(f".halfstep-{name}.partial")


def model_bytes(folder):
    return (folder / "model/model.safetensors").read_bytes()


def tensor_shapes(path):
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
    header.pop("__metadata__", None)
    return {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()}


def read_tensors(*paths):
    """Of FP32 files: lists of floats, by name."""
    tensors = {}
    for path in paths:
        content = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                tensors[name] = list(
                    struct.unpack_from(f"<{(end - begin) // 4}f", content, start + begin)
                )
    return tensors


def write_tensors(path, tensors):
    """Writes an FP32 file of (shape, list of floats), by name."""
    header, body = {}, b""
    for name, (shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}f", *values)
        offsets = [len(body), len(body) + len(packed)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        body += packed
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def edit_tensors(path, edit):
    """`edit` changes a dictionary as write_tensors takes."""
    shapes = tensor_shapes(path)
    tensors = {name: (shapes[name][1], values) for name, values in read_tensors(path).items()}
    edit(tensors)
    write_tensors(path, tensors)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def write_lines(path, objects):
    path.write_text("".join(json.dumps(one) + "\n" for one in objects))
    return path


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}, which .ci/run installs")


def output_of(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_certificate(folder):
    """Writes tls.key, and tls.crt, which is its own CA."""
    folder.mkdir(exist_ok=True)
    output_of(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as page:
        return page.read().decode()


def scrape(address):
    """Series by their full text, labels and all."""
    lines = [
        line for line in fetch(f"http://{address}/metrics").splitlines() if not line.startswith("#")
    ]
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}


class Cluster:
    """A coordinator and its workers, as an operator would start them."""

    def __init__(self, volume, *flags, address="127.0.0.1:0"):
        self.volume = volume
        self.flags = flags
        self.processes = []
        self.workers = []
        self.address = address
        self.start_coordinator()

    def _start(self, program, *flags):
        ready = self.volume / f"ready-{len(self.processes)}"
        flags = (*flags, "--metrics", "127.0.0.1:0", "--ready-file", ready)
        with open(self.volume / f"{program}.log", "a") as log:
            self.processes.append(start(program, *flags, stdout=log))
        wait_for(ready.exists)
        return self.processes[-1], json.loads(ready.read_text())

    def start_coordinator(self):
        places = ("--state-dir", self.volume / "state", "--volume", self.volume)
        self.coordinator, ready = self._start(
            "halfstep-coordinator", "--listen", self.address, *places, *self.flags
        )
        self.address, self.metrics, self.page = ready["address"], ready["metrics"], ready["web"]

    def add_worker(self, *flags):
        """Returns its metrics address."""
        before = len(self.json("workers"))
        flags = ("--coordinator", self.address, "--threads", 1, *(flags or ("--device", "cpu")))
        process, ready = self._start("halfstep-worker", *flags)
        self.workers.append(process)
        wait_for(lambda: len(self.json("workers")) > before)
        return ready["metrics"]

    def call(self, *arguments, status=0):
        return halfstep(*arguments, "--coordinator", self.address, status=status)

    def refuse(self, *arguments):
        """Checks that the command fails for reading what belongs to another owner."""
        command = start("halfstep", *arguments, "--coordinator", self.address)
        said = command.communicate(timeout=300)[0]
        assert command.returncode in (1, 2), said
        assert "owner" in said, said

    def json(self, *arguments):
        return json.loads(self.call(*arguments, "--json").stdout)

    def submit_endless(self, job, *flags):
        """Returns its folder once it is training."""
        folder = self.volume / self.json("submit", job, *sets(steps=FOR_EVER), *flags)["folder"]
        wait_for_steps(folder, 3)
        return folder

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


class ScriptCluster(Cluster):
    """A cluster whose workers run a script. Those that are added before the job start with it."""

    command = None
    waiting = 0

    def start_script(self, *command, **variables):
        variables = {"HALFSTEP_COORDINATOR": self.address, "HALFSTEP_JOB": "rhyme"} | variables
        with open(self.volume / "script.log", "a") as log:
            process = subprocess.Popen(
                [os.environ["HALFSTEP_PYTHON"], *map(str, command)],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        self.workers.append(process)
        return process

    def add_worker(self):
        if self.command is None:
            self.waiting += 1
            return
        before = len(self.json("workers"))
        self.start_script(*self.command)
        wait_for(lambda: len(self.json("workers")) > before)

    def submit_endless(self, job, *flags):
        self.command = [job, *sets(steps=FOR_EVER), *flags]
        for _ in range(self.waiting):
            self.add_worker()
        folder = self.volume / self.json("status", "rhyme")["folder"]
        wait_for_steps(folder, 3, self.waiting)
        return folder
