"""The metrics, alerts and dashboards under a real Prometheus, and TensorBoard's own reader."""

import json
import math
import re
import subprocess
import urllib.parse

import pytest
from harness import (
    ROOT,
    Cluster,
    fetch,
    free_port,
    halfstep,
    history,
    need,
    output_of,
    sets,
    wait_for,
)

FILES = ROOT / "deploy/helm/halfstep/files"


def test_promtool_passes_the_rules_and_each_has_its_runbook_entry():
    need("promtool")
    output_of("promtool", "check", "rules", FILES / "alerts.yaml")
    output_of("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yaml")
    output_of(
        "promtool", "check", "config", "--syntax-only", ROOT / "deploy/prometheus/prometheus.yaml"
    )
    alerts = re.findall(r"alert: (\w+)", (FILES / "alerts.yaml").read_text())
    assert alerts == re.findall(r"### (Halfstep\w+)", (ROOT / "docs/monitoring.md").read_text())


def test_the_dashboards_are_what_grafanas_sdk_builds():
    pytest.importorskip("grafana_foundation_sdk")
    import dashboards

    stored = {path.name: path.read_text() for path in (FILES / "dashboards").iterdir()}
    assert stored == dashboards.render(), "run deploy/grafana/dashboards.py"


@pytest.fixture
def watched(tmp_path):
    """A cluster of two workers, and a function that asks its Prometheus."""
    need("prometheus", "promtool")
    cluster = Cluster(tmp_path, "--archive", tmp_path.with_suffix(".archive"))
    cluster.targets = [cluster.metrics, cluster.add_worker(), cluster.add_worker()]
    settings = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [
            {"job_name": "halfstep", "static_configs": [{"targets": cluster.targets}]}
        ],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/tsdb"]
    cluster.processes.append(
        subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"])
    )

    def ask(path, **parameters):
        try:
            return json.loads(
                fetch(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
            )["data"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, error.read()  # noqa: PT017
            return {"result": []}

    wait_for(lambda: len(ask("query", query="up == 1")["result"]) == 3)
    yield cluster, ask
    cluster.close()


def test_a_job_with_drills_fills_every_panel_and_its_collapse_raises_the_alert(watched, job):
    cluster, ask = watched
    overflows = {"fault": "gradient_overflow", "attempts": list(range(150, 162))}
    drills = json.dumps([overflows, {"fault": "forward_nan", "attempts": [170]}])
    scale = "{policy: torch, window: 1, max: 65536}"
    intervals = sets(validate__every_steps=50, checkpoint__every_steps=50)
    folder = cluster.submit_endless(job, *intervals, *sets(drills=drills, loss_scale=scale))
    wait_for(lambda: len(history(folder, "attempt")) > 200)

    # The scale is back up before long, and the dip must show however the scrapes fell.
    alerts = wait_for(
        lambda: [a for a in ask("alerts")["alerts"] if "Collapsing" in a["labels"]["alertname"]]
    )
    assert (alerts[0]["state"], alerts[0]["annotations"]["explain"]) == (
        "firing",
        "halfstep explain job-1",
    )
    assert cluster.json("status", "job-1")["state"] == "running"

    # Faults from before the first scrape of a series make no increase, so here are more.
    later = history(folder, "attempt")[-1]["attempt"]
    cluster.call(
        "set",
        "job-1",
        f"drills=[{{fault: gradient_overflow, attempts: {list(range(later, later + 3000, 10))}}}]",
    )
    for path in (FILES / "dashboards").iterdir():
        board = json.loads(path.read_text())
        for variable in board["templating"]["list"][1:]:
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            assert ask(
                f"label/{label}/values", **{"match[]": selector.replace("$cluster", "halfstep")}
            )
        for target in (target for panel in board["panels"] for target in panel["targets"]):
            query = (
                target["expr"]
                .replace("$cluster", "halfstep")
                .replace("$job", "job-1")
                .replace("$__rate_interval", "1m")
            )
            wait_for(
                lambda query=query: any(
                    math.isfinite(float(series["value"][1]))
                    for series in ask("query", query=query)["result"]
                )
            )

    for target in cluster.targets:
        output_of("promtool", "check", "metrics", input=fetch(f"http://{target}/metrics"))
    exported = set(ask("label/__name__/values"))
    assert set(re.findall(r"halfstep_\w+", (FILES / "alerts.yaml").read_text())) <= exported


def test_tensorboard_reads_each_step_once_after_a_rollback(job, folder):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    halfstep("run", job, "--dir", folder, *sets(checkpoint__every_steps=4))
    halfstep("run", job, "--dir", folder, "--from-step", 8, *sets(optimizer__lr=1e-4))
    events = loader.EventAccumulator(str(folder / "tensorboard")).Reload()
    losses = {attempt["step"]: attempt["loss"] for attempt in history(folder, "attempt")}
    assert [point.step for point in events.Scalars("train/loss")] == list(losses)
    assert [point.value for point in events.Scalars("train/loss")] == pytest.approx(
        list(losses.values())
    )
    assert {"validation/loss", "precision/log2_loss_scale", "underflow/transformer.h.0"} <= set(
        events.Tags()["scalars"]
    )
