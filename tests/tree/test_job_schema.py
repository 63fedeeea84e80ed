"""The job file's proto, its JSON Schema and its reference page say the same."""

import json
import re
import sys

import jsonschema
import pytest
import yaml
from harness import ROOT, output_of

SCHEMA = json.loads((ROOT / "docs/job.schema.json").read_text())
PAGE = (ROOT / "docs/job-file.md").read_text()
KEYS_SECTION = PAGE[PAGE.index("\n## Keys") : PAGE.index("\n## Combinations")]
DEFAULTS = dict(re.findall(r"^\| `([\w.]+)` \|(.*?)\|", KEYS_SECTION, re.MULTILINE))


def leaves(schema, prefix=""):
    for name, field in schema["properties"].items():
        if "properties" in field:
            yield from leaves(field, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def test_the_schema_is_what_the_proto_gives():
    assert json.loads(output_of(sys.executable, ROOT / "scripts/job_schema.py")) == SCHEMA
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_the_reference_page_has_each_key_and_no_other():
    assert sorted(DEFAULTS) == sorted(key for key, _ in leaves(SCHEMA))


def test_the_reference_page_has_the_protos_defaults():
    compared = 0
    for key, field in leaves(SCHEMA):
        stated = re.search(
            r'Default "?(\d[\d.e-]*\d|\d|true|false|(?<=")\w+)|"(\w+)" \(the default\)',
            field["description"],
        )
        if stated and key != "name":  # The client fills in the file's name.
            value = re.escape(stated[1] or stated[2])
            assert re.match(rf" `?{value}\b", DEFAULTS[key]), key
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_fit_the_schema(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)


@pytest.mark.parametrize(
    "text", ["optimiser: {}", "batch: {size: many}", "drills: [{falt: spike}]", "steps: 1.5"]
)
def test_the_schema_refuses_a_slip(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
