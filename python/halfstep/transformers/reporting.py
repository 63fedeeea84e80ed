"""Keeps a Trainer's reports, such as those of `report_to`, on one worker at a time."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback


def _is_reporter(callback: Any) -> bool:
    return isinstance(callback, PrinterCallback) or any(
        kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__
    )


class Reporters:
    """Such a callback connects when training begins, and only on the main worker. Any worker may
    become the main one later, so each gets them, and their beginning, when it does."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, handler = trainer, trainer.callback_handler
        # Halfstep shows the progress, so the Trainer only prints its logs.
        own = [
            PrinterCallback() if isinstance(callback, ProgressCallback) else callback
            for callback in handler.callbacks
        ]
        self._reporters = [callback for callback in own if _is_reporter(callback)]
        handler.callbacks = [callback for callback in own if not _is_reporter(callback)]
        self._are_attached = self._have_begun = False

    def attach(self, is_main: bool, has_begun: bool) -> None:
        """`has_begun` says whether the other callbacks have had `on_train_begin`."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = is_main
        if is_main == self._are_attached:
            return
        self._are_attached = is_main
        others = [callback for callback in handler.callbacks if callback not in self._reporters]
        if is_main and has_begun and not self._have_begun:
            handler.callbacks = self._reporters
            handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
        self._have_begun |= is_main
        # The Trainer has them after its own flow and before the user's callbacks.
        handler.callbacks = [*others[:1], *self._reporters, *others[1:]] if is_main else others
