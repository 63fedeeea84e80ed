"""Whether `explain` says that a figure calls for action, on short histories."""

import pytest
from harness import halfstep, write_lines


def explain(tmp_path, *events):
    write_lines(tmp_path / "history.jsonl", events)
    return halfstep("explain", tmp_path).stdout


@pytest.mark.parametrize(
    ("seconds", "judgement"),
    [
        ({"training": 100, "checkpoint": 100}, "In so short a job"),
        ({"training": 950, "checkpoint": 50}, "Those shares call for no action"),
        ({"training": 800, "validation": 200}, "raise validate.every_steps"),
        ({"training": 800, "checkpoint": 200}, "raise checkpoint.every_steps"),
        ({"training": 800, "recovery": 200}, "find out why workers are lost"),
        ({"training": 800, "retry": 200}, "To spend less on retries"),
        ({"training": 800, "straggler": 200}, "give the workers equal devices"),
        ({"training": 800, "queue": 200}, "add workers"),
    ],
)
def test_a_large_share_of_a_long_job_gets_its_remedy(tmp_path, seconds, judgement):
    goodput = {f"{part}_seconds": value for part, value in seconds.items()}
    report = explain(tmp_path, {"event": "state", "state": "succeeded", "goodput": goodput})
    assert judgement in report
    assert report.count("To spend less") == (seconds["training"] == 800)


@pytest.mark.parametrize(
    ("figures", "judgement"),
    [
        ({}, "These call for no action"),
        ({"activation_headroom": 1.5}, "within a factor of 4 of overflowing"),
        ({"underflow": 0.05}, "gradients round to zero"),
    ],
)
def test_one_layer_near_the_edge_of_its_range_calls_for_action(tmp_path, figures, judgement):
    calm = {"name": "h.0", "underflow": 0, "activation_headroom": 10, "gradient_headroom": 3}
    segments = [calm, calm | {"name": "h.1"} | figures]
    assert judgement in explain(tmp_path, {"event": "statistics", "step": 1, "segments": segments})


def test_a_later_warning_of_another_kind_does_not_hide_a_lost_worker(tmp_path):
    told = [("lost_worker", "lost worker a"), ("lost_worker", "lost worker b"), ("stall", "stuck")]
    events = [{"event": "warning", "kind": kind, "message": message} for kind, message in told]
    report = explain(tmp_path, *events)
    assert "Warning (the last of 2 of its kind): lost worker b." in report
    assert "Warning: stuck." in report


def test_calm_figures_from_before_an_overflow_are_not_called_harmless(tmp_path):
    calm = {"name": "h.0", "underflow": 0, "activation_headroom": 10, "gradient_headroom": 3}
    overflow = {"event": "attempt", "step": 2, "verdict": "retry", "cause": "forward_overflow"}
    report = explain(tmp_path, {"event": "statistics", "step": 1, "segments": [calm]}, overflow)
    assert "from before the last forward overflow" in report
    assert "no action" not in report
