"""Prints docs/job.schema.json, the JSON Schema of a job file, from job_spec.proto.

usage: build/test/bin/python scripts/job_schema.py > docs/job.schema.json
"""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2

Field = descriptor_pb2.FieldDescriptorProto
Schema = dict[str, Any]

PROTO = Path(__file__).resolve().parents[1] / "proto"
# A job file may write numbers as 2^16 or 10_000, which are strings to most YAML parsers.
NUMBER = r"^([+-]?[0-9_.]+([eE][+-]?[0-9]+)?|2\^-?[0-9]+)$"
SCALARS: dict[int, Schema] = {
    Field.TYPE_STRING: {"type": ["string", "number"]},
    Field.TYPE_BOOL: {"type": ["boolean", "string"], "pattern": "^(yes|no|on|off)$"},
    Field.TYPE_INT32: {"type": ["integer", "string"], "pattern": NUMBER},
    Field.TYPE_INT64: {"type": ["integer", "string"], "pattern": NUMBER},
    Field.TYPE_DOUBLE: {"type": ["number", "string"], "pattern": NUMBER},
}


class Converter:
    def __init__(self, file: descriptor_pb2.FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(place.path): " ".join(place.leading_comments.split())
            for place in file.source_code_info.location
        }

    def message(self, name: str) -> Schema:
        if name == "Struct":
            return {"type": ["object"]}
        index = [message.name for message in self._file.message_type].index(name)
        properties = {
            # The path is that of a field of a message, in descriptor.proto's numbers.
            field.name: self._field(field, self._comments[4, index, 2, place])
            for place, field in enumerate(self._file.message_type[index].field)
            if field.type_name != ".halfstep.v1.ScriptSpec"  # Only `fit` and `adopt` set it.
        }
        return {"type": ["object"], "additionalProperties": False, "properties": properties}

    def _field(self, field: Field, comment: str) -> Schema:
        is_message = field.type == Field.TYPE_MESSAGE
        one = self.message(field.type_name.split(".")[-1]) if is_message else SCALARS[field.type]
        # Null restores a default.
        schema = {"description": comment, **one, "type": [*one["type"], "null"]}
        if field.type == Field.TYPE_STRING and (words := re.findall(r'"(\w+)"', comment)):
            schema["examples"] = list(dict.fromkeys(words))
        if field.label == Field.LABEL_REPEATED:
            # One item may stand for a list of one.
            schema |= {"type": ["array", *schema["type"]], "items": one}
        return schema


def job_schema() -> Schema:
    flags = ["--include_source_info", "--descriptor_set_out=/dev/stdout"]
    output = subprocess.check_output(["protoc", *flags, "halfstep/v1/job_spec.proto"], cwd=PROTO)
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(output).file
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Halfstep job"}
    return header | Converter(file).message("JobSpec")


if __name__ == "__main__":
    text = json.dumps(job_schema(), indent=1)
    # Lists of words stay on one line.
    print(re.sub(r'\[\s+("[^][{}]*")\s+\]', lambda found: f"[{' '.join(found[1].split())}]", text))
