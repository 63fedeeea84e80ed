"""Pushes a Trainer's output_dir to the Hub without the run folder that shares it."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from huggingface_hub import HfApi

RUN_FOLDER = [
    "history.jsonl*",
    "run.json",
    *(f"{name}/*" for name in ("checkpoints", "logs", "model", "state", ".staging", ".trash")),
]


@contextlib.contextmanager
def leaving_out_run_folder() -> Iterator[None]:
    """The Trainer has no way to be told what to leave out, so this adds to its own patterns."""
    upload = HfApi.upload_folder

    def upload_less(api: Any, **arguments: Any) -> Any:
        patterns = [*(arguments.pop("ignore_patterns", None) or ()), *RUN_FOLDER]
        return upload(api, **arguments, ignore_patterns=patterns)

    with mock.patch.object(HfApi, "upload_folder", upload_less):
        yield


def push_in_background(trainer: Any) -> None:
    """What the Trainer does at each checkpoint under hub_strategy="every_save"."""
    if trainer.args.hub_strategy == "end":
        return
    with tempfile.TemporaryDirectory(dir=trainer.args.output_dir, prefix="_push") as folder:
        trainer.save_model(folder, _internal_call=True)
        with leaving_out_run_folder():
            trainer._push_from_checkpoint(folder)
