"""Where a replica gets its state other than from a checkpoint: from a peer, or its own start."""

import json
import tempfile

import torch

from ..errors import Error
from .files import blocks_of, describe_tensor, empty_tensor, read_into
from .fingerprints import bytes_of
from .group import Group
from .state import Snapshot, State


def broadcast_text(group: Group, text: str, root: int) -> str:
    """Returns the `text` of the rank `root`, which is not empty. The others give an empty one."""
    content = bytearray(text.encode())
    length = int(group.broadcast(torch.tensor([len(content)], device=group.device), root))
    row = torch.frombuffer(content or bytearray(length), dtype=torch.uint8).to(group.device)
    return bytes(group.broadcast(row, root).cpu().numpy()).decode()


def copy_from_peer(state: State, group: Group, root: int, needs_it: bool) -> None:
    """Every member calls this. Each tensor arrives in a new buffer, so a cut harms no replica."""
    if group.size == 1:
        return
    if group.rank == root:
        snapshot = state.take()
        layout = {name: describe_tensor(name, t) for name, t in snapshot.tensors.items()}
        broadcast_text(group, json.dumps([snapshot.tree, layout]), root)
        for tensor in snapshot.tensors.values():
            group.broadcast(bytes_of(tensor).to(group.device), root)
        return
    tree, layout = json.loads(broadcast_text(group, "", root))
    coming = iter(layout)

    def receive(name: str | None) -> torch.Tensor:
        """Returns the tensor `name`, and passes over any that come before it."""
        for sent in coming:
            tensor = empty_tensor(layout[sent], group.device)
            group.broadcast(bytes_of(tensor), root)
            if sent == name:
                return tensor
        return torch.empty(0)

    if needs_it:
        state.load(tree, receive)
    receive(None)


class InitialState:
    """The state that the script began with, for a rollback to the start.

    It waits in a temporary file that has no name, since it is large and seldom needed.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._tree = snapshot.tree
        self._layout = {name: describe_tensor(name, t) for name, t in snapshot.tensors.items()}
        self._offsets: dict[str, int] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for name, tensor in snapshot.tensors.items():
                self._offsets[name] = self._file.tell()
                self._file.writelines(blocks_of([tensor]))
            self._file.flush()
        except OSError as error:
            raise Error(
                f"cannot keep the initial weights in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder that has room for them"
            ) from None

    def close(self) -> None:
        self._file.close()

    def load_into(self, state: State) -> None:
        def read(name: str) -> torch.Tensor:
            self._file.seek(self._offsets[name])
            return read_into(self._file, empty_tensor(self._layout[name], "cpu"))

        state.load(self._tree, read)
