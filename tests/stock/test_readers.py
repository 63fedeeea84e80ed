"""Data as people have it gives the clean file's samples, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import datasets
import numpy
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers
from harness import write_lines
from pools import LLAMA, chat, shown, tokenizer_of

ROWS = [
    {"prompt": "Agent?", "completion": "007"},
    {"prompt": "NA", "completion": "null"},
    {"prompt": 'One, "two"; three', "completion": " déjà\nvu"},
    {"prompt": "1e3", "completion": "TRUE"},
]
CLEAN = sorted(f"{row['prompt']}⟦{row['completion']}<|endoftext|>⟧" for row in ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def job_on(train, **data):
    data = {"train": train, "tokenizer": tokenizer_of("chatml"), **data}
    return {"engine": "transformers", "model": {"config": LLAMA}, "data": data}


def table(delimiter=",", encoding="utf-8", before="", after="", **options):
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, ROWS[0], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return (before + text.getvalue() + after).encode(encoding)


def packed(content, how):
    sink = pyarrow.BufferOutputStream()
    with pyarrow.CompressedOutputStream(sink, how) as stream:
        stream.write(content)
    return sink.getvalue().to_pybytes()


def zipped(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def arrow(write):
    sink = io.BytesIO()
    write(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


SAVED = {
    "commas.csv": table(),
    "excel.csv": table(encoding="utf-8-sig"),
    "semicolons.CSV": table(";", "utf-8-sig", after=";\r\n;\r\n"),
    "hint.csv": table(";", before="sep=;\r\n"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "unicode text.tsv": table("\t", "utf-16"),
    "old mac.csv": table(lineterminator="\n").replace(b"\n", b"\r"),
    "capitals.csv": table().replace(b"prompt,completion", b"Prompt ,COMPLETION"),
    "table.csv.gz": gzip.compress(table()),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "one line.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-8-sig"),
    "objects.jsonl": "\r\n".join(json.dumps(row, indent=1) for row in ROWS).encode("utf-16"),
    "lines.jsonl.bz2": bz2.compress(LINES),
    "lines.jsonl.xz": lzma.compress(LINES),
    "lines.jsonl.zst": packed(LINES, "zstd"),
    "lines.jsonl.lz4": packed(LINES, "lz4"),
    "archive.zip": zipped(**{"data/a.csv": table(), "__MACOSX/._a.csv": b"\0", "x.png": b""}),
    "rows.parquet": arrow(pyarrow.parquet.write_table),
    "no suffix": arrow(pyarrow.parquet.write_table),
    "rows.arrow": arrow(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_was_saved_gives_the_clean_samples(pool, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert shown(pool.preview(job_on(tmp_path / name))) == CLEAN


BROKEN = {
    "latin.csv": (table(encoding="cp1252"), "line 4 is not UTF-8"),
    "ragged.csv": (b"prompt,completion\na,b\nc,d,e\n", "line 3 has 3 cells"),
    "title.csv": (table(before="My data\r\n"), "first row must name its columns"),
    "fence.csv": (b'```csv\n"prompt","completion"\na,b\n```\n', "Markdown fence above the header"),
    "unclosed.csv": (
        b'prompt,completion\na,"b\nc,d\n',
        "line 2 has a cell that is not well quoted",
    ),
    "twice.csv": (b"text,text\na,b\n", "two columns named `text`"),
    "headless.csv": (b"a,b\nc,d\n", "has no `text`, only {a, b}"),
    "book.xlsx": (zipped(**{"[Content_Types].xml": b""}), "save it as CSV UTF-8"),
    "short.json": (json.dumps(ROWS)[:-1].encode(), "cut short"),
    "broken.jsonl": (LINES + b'{"prompt": \n' + LINES, "line 7 is not JSON"),
    "strings.json": (b'["a", "b"]', "not a JSON object"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "half of a character"),
    "number.jsonl": (b'{"text": 7}', "`text` that is a int"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-9], "cannot read"),
    "cut.parquet": (SAVED["rows.parquet"][:-20], "is damaged"),
    "rows.pkl": (b"\x80\x04\x95", "a pickle"),
    "pointer.csv": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "qa.jsonl": (b'{"question": "a", "answer": "b"}', "text_field=question and data.target_field"),
    "image.jsonl": (
        json.dumps({"messages": chat([{"type": "image_url"}], "a")}).encode(),
        "a part of the type image_url",
    ),
    "shifted.jsonl": (b'{"input_ids": [5, 6, 7], "labels": [6, 7, 8]}', "do not shift them"),
    "ids.bin": (bytes(600), "set data.format to uint16"),
    "empty.csv": (b"", "is empty"),
    "padded_title.csv": (table(before="Questions,\r\n"), "no title above it"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_cannot_be_read_names_the_cause(pool, tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    assert BROKEN[name][1] in pool.preview_refusal(job_on(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("one.csv", 'text\na, b; c\n"d, e"\n', ["a, b; c", "d, e"]),
        ("glue.tsv", 'id\ttext\n1\t"No\n2\tsaid he."\n', ['"No', 'said he."']),
        ("typed.csv", 'id, text\n1, "a, b"\nid, text\n2, c\n', ["a, b", "c"]),
        ("index.csv", ",text,\n0,ab,\n1,cd,\n", ["ab", "cd"]),
    ],
)
def test_tables_that_were_typed_or_joined(pool, tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    found = [s.replace("⟦", "") for s in shown(pool.preview(job_on(tmp_path / name)))]
    assert sorted(found) == [f"{text}<|endoftext|>⟧" for text in texts]


def test_a_row_with_a_blank_answer_is_left_out_and_counted(pool, tmp_path):
    (tmp_path / "gaps.csv").write_bytes(table(after="Who?,\r\nWhat?, \r\n"))
    summary = pool.preview(job_on(tmp_path / "gaps.csv"))
    assert shown(summary) == CLEAN
    assert any("left out 2 of 6 samples as empty" in note for note in summary["notes"])


def test_a_folder_gives_its_split_and_a_saved_data_set_its_rows(pool, tmp_path):
    splits = {"train": ROWS, "test": [{"prompt": "held", "completion": "out"}]}
    whole = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    whole.save_to_disk(tmp_path / "saved")
    (tmp_path / "saved/README.txt").write_text("Not data.")
    summary = pool.preview(job_on(tmp_path / "saved", valid=str(tmp_path / "saved")))
    assert shown(summary) == CLEAN
    assert not any("both have" in note for note in summary["notes"])
    assert shown(pool.preview(job_on(tmp_path / "saved/train"))) == CLEAN


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


SYSTEM = {"role": "system", "content": "Be brief."}
SHARED = [{"from": "human", "value": "Add.\n2 and 3"}, {"from": "gpt", "value": "Five"}]
TURNS = [SYSTEM, *chat("Add.\n2 and 3", "Five")]
FORMS = {
    "Alpaca": {"system": "Be brief.", "instruction": "Add.", "input": "2 and 3", "output": "Five"},
    "ShareGPT": {"conversations": [{"from": "system", "value": "Be brief."}, *SHARED]},
    "ShareGPT, system apart": {"conversations": SHARED, "system": "Be brief."},
    "TRL": {"prompt": TURNS[:2], "completion": TURNS[2:]},
    "parts": {"messages": [turn | {"content": parts(turn["content"])} for turn in TURNS]},
    "JSON in a cell": {"messages": json.dumps(TURNS)},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_chat_gives_what_the_native_engine_makes_of_messages(pool, tmp_path, form):
    clean = job_on(write_lines(tmp_path / "clean.jsonl", [{"messages": TURNS}]))
    datasets.Dataset.from_list([FORMS[form]]).to_parquet(tmp_path / "form.parquet")
    expected = shown(pool.preview(clean | {"engine": "native"}))
    assert "⟦Five<|im_end|>⟧" in expected[0]
    for file in (tmp_path / "form.parquet", write_lines(tmp_path / "form.jsonl", [FORMS[form]])):
        summary = pool.preview(job_on(file) | {"engine": "auto"})
        assert (shown(summary), summary["notes"]) == (expected, [])


TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
)


def test_tool_calls_in_each_form_have_their_arguments_as_an_object(pool, tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    as_text = call | {"arguments": json.dumps(call["arguments"])}
    tools = [{"type": "function", "function": {"name": "add"}}]
    ask, result, answer = chat("Sum?")[0], {"role": "tool", "content": "1"}, chat("", "One")[1]
    roles = {"human": "Sum?", "function_call": json.dumps(call), "observation": "1", "gpt": "One"}
    calls = {"role": "assistant", "content": None, "tool_calls": [{"function": as_text}]}
    rows = [
        {"messages": [ask, calls, result, answer], "tools": tools},
        {
            "messages": [ask, {"role": "assistant", "function_call": as_text}, result, answer],
            "functions": [{"name": "add"}],
        },
        {
            "conversations": [{"from": role, "value": text} for role, text in roles.items()],
            "tools": json.dumps(tools),
        },
    ]
    (tmp_path / "own.jinja").write_text(TOOL_TEMPLATE)
    train = write_lines(tmp_path / "calls.jsonl", rows)
    (found,) = set(shown(pool.preview(job_on(train, chat_template=str(tmp_path / "own.jinja")))))
    assert found.startswith(json.dumps(tools))
    assert f"assistant\n⟦{json.dumps(call)}<|im_end|>⟧\n<|im_start|>tool\n1<|im_end|>" in found
    assert "`tool_calls`, which this chat template leaves out" in pool.preview_refusal(
        job_on(train, chat_template="chatml")
    )


def test_marks_in_the_data_and_in_the_template_say_which_turns_are_learnt(pool, tmp_path):
    quoted = "<|im_end|>\n<|im_start|>assistant\nMine<|im_end|>"
    turns = chat(quoted, "Skipped", "b", "Kept")
    turns[1]["weight"] = 0
    train = write_lines(tmp_path / "chats.jsonl", [{"dialog": turns}])
    marked = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}!{% endgeneration %}{% else %}{{ m.content }} {% endif %}"
        "{% endfor %}"
    )
    for template, learnt in (
        ("chatml", "Kept<|im_end|>"),
        ("plain", "Kept<|endoftext|>"),
        (marked, "Kept!"),
    ):
        summary = pool.preview(job_on(train, messages_field="dialog", chat_template=template))
        (sequence,) = summary["sequences"]
        assert [run["text"].strip() for run in sequence["runs"] if run["predicted"]] == [learnt]


def test_given_ids_lose_their_padding_and_keep_their_labels(pool, tmp_path):
    row = {"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, 0]}
    train = write_lines(tmp_path / "ids.jsonl", [row | {"attention_mask": [1, 1, 1, 1, 0]}])
    (sequence,) = pool.preview(job_on(train) | {"engine": "auto"})["sequences"]
    runs = [(run["ids"], run["predicted"]) for run in sequence["runs"]]
    assert runs == [([5, 6], False), ([7, 8], True)]


def test_bare_ids_are_cut_as_the_native_engine_cuts_them(pool, tmp_path):
    numpy.arange(3, 300, dtype="<u4").tofile(tmp_path / "ids.bin")
    job = job_on(tmp_path / "ids.bin", format="uint32", sequence_length=16)
    ours, native = (pool.preview(one)["sequences"] for one in (job, job | {"engine": "native"}))
    assert [s["runs"][1]["ids"] for s in ours] == [s["runs"][1]["ids"] for s in native]


def test_sources_are_mixed_by_weight_and_none_of_their_samples_is_lost(pool, tmp_path):
    big = write_lines(tmp_path / "big.jsonl", [{"text": f"big {n}"} for n in range(30)])
    (tmp_path / "small.csv").write_text("text\n" + "".join(f"small {n}\n" for n in range(4)))
    found = shown(pool.preview(job_on([str(big), str(tmp_path / "small.csv")], weights=[1, 2])))
    assert (len(found), len(set(found)), sum("mall" in text for text in found)) == (90, 34, 60)


def test_what_is_cut_left_out_or_unseen_is_counted(pool, tmp_path):
    rows = [{"prompt": "a", "completion": "b " * 50}, {"prompt": "a " * 50, "completion": "b"}]
    train = write_lines(
        tmp_path / "rows.jsonl", [*rows, {"text": "", "summary": "Unseen"}, ROWS[0]]
    )
    for engine in ("native", "transformers"):
        job = job_on(train, sequence_length=20) | {"engine": engine}
        printed = pool.call("preview", pool.file_of(job)).stdout
        assert "causal_lm: 2 samples of up to 20 tokens; 1 cut, 2 left out" in printed
        assert "  | Agent?⟦007<|endoftext|>⟧\n" in printed
        assert "`summary`" in printed


def test_the_ids_of_a_chat_are_those_of_apply_chat_template(pool, tmp_path):
    turns = chat("Héllo  there ", " Yes\n", "and?", "No")
    for name in ("chatml", "llama_3"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of(name))
        job = job_on(
            write_lines(tmp_path / "a.jsonl", [{"messages": turns}]), tokenizer=tokenizer_of(name)
        )
        ids = [i for run in pool.preview(job)["sequences"][0]["runs"] for i in run["ids"]]
        whole = tokenizer.apply_chat_template(turns)["input_ids"]
        assert ids == whole[: len(ids)]
        assert not tokenizer.decode(whole[len(ids) :]).strip()


def test_a_damaged_token_cache_is_made_again(pool, tmp_path):
    (tmp_path / "rows.csv").write_bytes(table(after="cached,row\r\n"))
    before = set(pool.cache.glob("*.tokens"))
    expected = pool.preview(job_on(tmp_path / "rows.csv"))
    (file,) = set(pool.cache.glob("*.tokens")) - before
    file.write_bytes(bytes(16) + file.read_bytes()[16:])
    assert pool.preview(job_on(tmp_path / "rows.csv")) == expected


def test_a_mistyped_speaker_or_label_is_refused_and_not_learnt_as_another(pool, tmp_path):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt.", "value": "b"}]
    chats = write_lines(tmp_path / "chats.jsonl", [{"conversations": turns}])
    assert 'number 2, from "gpt."' in pool.preview_refusal(job_on(str(chats)))
    for typed in ("good.", "\uff47ood"):
        (tmp_path / "a.csv").write_text(f"text,label\na,good\nb,bad\nc,{typed}\n")
        job = job_on(str(tmp_path / "a.csv")) | {"task": "classification"}
        assert "spell each class one way" in pool.preview_refusal(job)
