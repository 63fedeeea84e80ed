"""Translation and masked language models."""

import random

import pytest
from harness import (
    FIXTURES,
    FOR_EVER,
    halfstep,
    history,
    model_bytes,
    scrape,
    sets,
    wait_for,
    warnings,
    write_lines,
)

TRANSLATE = """\
model:
  config: {model_type: bart, vocab_size: 256, d_model: 32, encoder_layers: 1, decoder_layers: 1,
           encoder_attention_heads: 2, decoder_attention_heads: 2, encoder_ffn_dim: 64,
           decoder_ffn_dim: 64, max_position_embeddings: 16, dropout: 0.02, init_std: 0.1}
data: {train: train.from, train_targets: train.to, valid: valid.from, valid_targets: valid.to}
batch: {size: 32}
steps: 400
label_smoothing: 0.1
optimizer: {lr: 1e-2}
schedule: {kind: inverse_sqrt, warmup_steps: 50}
"""
MASK = f"""\
model:
  config: {{model_type: bert, vocab_size: 200, hidden_size: 32, num_hidden_layers: 1,
            num_attention_heads: 2, intermediate_size: 32, max_position_embeddings: 16}}
data: {{train: pairs.jsonl, valid_fraction: 0.1, tokenizer: {FIXTURES}/text/bert/tokenizer.json}}
steps: 150
optimizer: {{lr: 1e-2}}
"""


@pytest.fixture
def translate(job):
    """The translation of a sentence is it in capitals."""
    choose = random.Random(0)
    for name, count in (("train", 2000), ("valid", 100)):
        lines = "".join(
            " ".join(choose.choices("abcdef", k=choose.randint(4, 6))) + "\n" for _ in range(count)
        )
        (job.parent / f"{name}.from").write_text(lines + "\n" * (name == "train"))
        (job.parent / f"{name}.to").write_text(lines.upper() + "\n" * (name == "train"))
    job.write_text(TRANSLATE)
    return job


@pytest.fixture
def mask(job):
    write_lines(
        job.parent / "pairs.jsonl", [{"text": "the loss scale", "text_pair": "doubles"}] * 40
    )
    job.write_text(MASK)
    return job


def test_it_learns_to_translate_and_generate_gives_the_validations_hypotheses(translate, folder):
    average = sets(checkpoint="{every_steps: 10, average_last: 2}")
    halfstep("run", translate, "--dir", folder, "--workers", 2, *average)
    assert "left out 1 of 2001 pairs as empty" in warnings(folder)
    last = history(folder, "validation")[-1]
    assert min(last["bleu"], last["subword_bleu"]) > 95
    assert last["loss"] < 0.3 < 0.8 < history(folder, "attempt")[-1]["loss"], (
        "only training smooths"
    )
    hypotheses = (folder / "hypotheses/step-400-averaged.txt").read_text()
    assert (
        halfstep("generate", folder / "model", "--input", folder.parent / "valid.from").stdout
        == hypotheses
    )
    assert (
        halfstep("generate", folder / "model", "a b c d", "", "--beam-size", 1).stdout
        == "A B C D\n\n"
    )


@pytest.mark.parametrize("kind", ["translate", "mask"])
def test_faults_and_workers_change_no_bit_and_the_probes_work(kind, request, folder, tmp_path):
    job = request.getfixturevalue(kind)
    exact = sets(
        precision__reduce="exact", steps=6, batch="{tokens: 200}", data__sequence_length=16
    )
    halfstep("run", job, "--dir", tmp_path / "calm", *exact)
    drills = "[{fault: out_of_memory, attempts: [2]}, {fault: forward_nan, attempts: [4], rank: 1}]"
    halfstep("run", job, "--dir", folder, "--workers", 3, *exact, *sets(drills=drills))
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")
    calm, stormy = (
        {**history(run, "validation")[-1], "time": 0} for run in (tmp_path / "calm", folder)
    )
    assert calm == stormy
    (fault,) = (a for a in history(folder, "attempt") if a.get("cause") == "forward_nan")
    assert fault["batch"]["involved"][0]["line"] > 0
    halfstep("verify", job)
    halfstep(
        "bench",
        job,
        "--seconds",
        0,
        "--recipes",
        "fp16,fp16_autocast,fp16_lean,bf16,fp32",
        *sets(data__train="[]", data__train_targets="[]"),
    )


def test_bleu_reaches_prometheus_and_may_stop_the_job(translate, cluster):
    cluster.add_worker()
    folder = cluster.submit_endless(translate, *sets(validate="{every_steps: 20, beam_size: 2}"))
    wait_for(
        lambda: [
            name for name in scrape(cluster.metrics) if name.startswith("halfstep_validation_bleu")
        ]
    )
    cluster.call("set", "job-1", "optimizer.lr=0", "validate.metric=bleu", "validate.patience=1")
    cluster.call("watch", "job-1")
    assert history(folder, "validation")[-1]["stops"]
    assert history(folder, "export")[-1]["step"] < FOR_EVER


def test_a_masked_model_learns_to_fill_its_masks(mask, folder):
    halfstep("run", mask, "--dir", folder, *sets(sample="{prompts: ['The [MASK] scale']}"))
    assert history(folder, "sample")[-1]["answers"][0]["text"] == "the loss scale"
    assert history(folder, "validation")[-1]["tokens"] == 4
    assert "has no mask" in halfstep("generate", folder / "model", "none", status=2).stderr
