"""The collectives of one generation, over Gloo or NCCL. Every wait ends with the generation."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import Future, TimeoutError
from typing import Any

import torch
import torch.distributed as dist

from ..worker.failures import first_sentence, is_out_of_memory
from ..worker.rendezvous import Cancelled, Rendezvous
from . import nccl
from .gloo import Gloo
from .transport import POLL, Transport, in_background


class Group:
    """The members of a generation. After Cancelled, a tensor that it was given must not be used
    again, since an abandoned collective may still write to it."""

    def __init__(
        self, rendezvous: Rendezvous, rank: int, size: int, host: str, device: torch.device
    ) -> None:
        self.rendezvous, self.rank, self.size, self.device = rendezvous, rank, size, device
        self.slow_paths: list[str] = []
        self._transport: Transport | None = None
        if size == 1:
            return
        # On a thread that can be left behind, since neither library can be stopped from connecting.
        connected: Future[Transport] = Future()
        in_background(lambda: self._connect(host, connected))
        with self._waiting():
            while self._transport is None:
                rendezvous.check()
                with contextlib.suppress(TimeoutError):
                    self._transport = connected.result(POLL.total_seconds())

    def _connect(self, host: str, connected: "Future[Transport]") -> None:
        place = (self.rendezvous, self.rank, self.size)
        try:
            if (gpu := nccl.describe_gpu(self.device)) is not None:
                self.rendezvous.put(f"gpu/{self.rank}", json.dumps(gpu).encode())
                gpus = [json.loads(self.rendezvous.get(f"gpu/{i}")) for i in range(self.size)]
                if (reason := nccl.why_not_nccl(gpus)) is None:
                    connected.set_result(nccl.Nccl(*place, self.device))
                    return
                self.slow_paths.append(f"gradients go through host memory, since {reason}")
            connected.set_result(Gloo(*place, host))
        except Exception as error:
            connected.set_exception(error)

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            in_background(transport.close)

    @contextlib.contextmanager
    def _blaming_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            raise Cancelled(f"a collective failed: {first_sentence(error)}") from None

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.rendezvous.waiting = True
        try:
            with self._blaming_peers():
                yield
        finally:
            self.rendezvous.waiting = False

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Starts to sum `tensor` over the members, in place. Returns the work to `wait` for."""
        self.rendezvous.check()
        if self._transport is None:
            return None
        with self._blaming_peers():
            return self._transport.launch(lambda backend: backend.allreduce([tensor]))

    def wait(self, work: Any) -> None:
        if self._transport is None:
            return
        with self._waiting():
            while not self._transport.has_ended(work):
                self.rendezvous.check()
            # A collective that was aborted ends too, with anything in its tensor.
            self.rendezvous.check()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self.wait(self.start_sum(tensor))
        return tensor

    def sum_numbers(self, numbers: list[float]) -> list[float]:
        if self.size == 1:
            return numbers
        return list(self.sum(torch.tensor(numbers, dtype=torch.float64).to(self.device)).tolist())

    def broadcast(self, tensor: torch.Tensor, root: int) -> torch.Tensor:
        """Overwrites `tensor`, which lies in order on the device, with the root's."""
        if self._transport is not None and tensor.numel() > 0:
            self.rendezvous.check()
            options = dist.BroadcastOptions()
            options.rootRank = root
            with self._blaming_peers():
                work = self._transport.launch(lambda backend: backend.broadcast([tensor], options))
            self.wait(work)
        return tensor
