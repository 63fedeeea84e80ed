"""`preview`, `evaluate` and exports of a chosen step, on the native engine."""

import json

import pytest
from harness import halfstep, history, model_bytes, sets, write_lines


def test_any_kept_step_or_the_best_is_exported_and_scores_as_it_did(cluster, job, tmp_path):
    pytest.importorskip("grpc_reflection", reason="needs the client's dependencies")
    from halfstep import Client

    cluster.add_worker()
    # The validation text is unlike the training text, so the last score is not the best.
    (job.parent / "valid.txt").write_text("0123456789" * 40)
    flags = sets(steps=30, checkpoint__every_steps=10, validate__every_steps=10)
    folder = cluster.volume / cluster.json("submit", job, *flags)["folder"]
    cluster.call("watch", "rhyme")
    scores = {line["step"]: line["loss"] for line in history(folder, "validation")}
    best = min(scores, key=scores.get)
    assert best != 30
    last = model_bytes(folder)
    assert cluster.json("evaluate", "rhyme")["loss"] == pytest.approx(scores[30], abs=1e-5)
    assert cluster.call("generate", "rhyme", "half", "--tokens", 5).stdout.startswith("half")

    for step, choice in ((20, ["--step", 20]), (10, ["--step", 10]), (best, ["--best"])):
        cluster.call("export", "rhyme", *choice, "--to", tmp_path / str(step))
        scored = cluster.json("evaluate", job, tmp_path / str(step))
        assert scored["loss"] == pytest.approx(scores[step], abs=1e-5)
    Client(cluster.address).job("rhyme").download(tmp_path / "python", step=20)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("python", "20")]
    assert weights[0] == weights[1]
    assert "10, 20, 30" in cluster.call("export", "rhyme", "--step", 15, status=2).stderr
    cluster.call("export", "rhyme")
    assert model_bytes(folder) == last


def test_a_preview_marks_what_is_predicted_and_counts_what_is_lost(job):
    rows = [("ab", "c"), ("a", "x" * 20), ("y" * 20, "z")]
    lines = [{"prompt": prompt, "completion": completion} for prompt, completion in rows]
    write_lines(job.parent / "rows.jsonl", lines)
    flags = sets(data="{train: rows.jsonl, sequence_length: 8}")
    summary = json.loads(halfstep("preview", job, "--json", *flags).stdout)
    assert (summary["samples"], summary["cut"], summary["left_out"]) == (2, 1, 1)
    printed = halfstep("preview", job, *flags).stdout
    assert "ab⟦c" in printed
    assert "a⟦xxxxxxxx⟧" in printed


def test_a_job_that_needs_a_missing_engine_is_told_how_to_install_it(job, folder, monkeypatch):
    monkeypatch.setenv("HALFSTEP_PYTHON", "/bin/false")
    (job.parent / "rows.csv").write_text("text\nhalf\n")
    error = halfstep("run", job, "--dir", folder, *sets(data__train="rows.csv"), status=2).stderr
    assert "rows.csv is a CSV table" in error
    assert "-m pip install" in error
    assert "[transformers]" in error
