"""Collectives that end when their generation does: over Gloo, and over a stand-in for NCCL."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from halfstep.torch import nccl, transport
from halfstep.torch.gradients import GradientSum, GradientTap
from halfstep.torch.group import Group
from halfstep.torch.tensors import ModelTensors
from halfstep.worker.rendezvous import Cancelled, Rendezvous
from harness import wait_for

CPU = torch.device("cpu")
REAL_NCCL = dist.ProcessGroupNCCL


class StandInNccl:
    """Behaves as ProcessGroupNCCL does: a collective waits for all ranks or for an abort, and after
    an abort it counts as completed, with anything in its tensor."""

    Options = REAL_NCCL.Options

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0, "a blocking communicator cannot be aborted"
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        self.store, self.rank, self.size = store, rank, size
        self.aborts, self.sequence, self.error = 0, 0, "SUCCESS"
        self.made.append(self)

    def eager_connect_single_device(self, device):
        if self.rank == 0:
            self.store.set("id", b"unique")
        assert self.store.get("id") == b"unique"

    def allreduce(self, tensors):
        self.sequence += 1
        parts = self.posted.setdefault(self.sequence, [])
        parts.append(tensors[0].clone())

        def is_completed():
            if self.aborts or len(parts) == self.size:
                tensors[0].copy_(torch.tensor(-1) if self.aborts else sum(parts))
                return True
            return False

        return SimpleNamespace(is_completed=is_completed, wait=lambda: None)

    def set_timeout(self, timeout):
        self.timeout = timeout

    def get_error(self):
        return getattr(torch._C._distributed_c10d.ErrorType, self.error)

    def abort(self):
        self.aborts += 1


@pytest.fixture(params=["gloo", "nccl"])
def library(request, monkeypatch):
    if request.param == "nccl":
        identities = iter(range(100))
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.setattr(StandInNccl, "made", [], raising=False)
        monkeypatch.setattr(StandInNccl, "posted", {}, raising=False)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", StandInNccl)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(nccl, "describe_gpu", lambda _: [next(identities), [2, 27, 0]])
    return request.param


def meeting_places(size):
    places = []

    def relay(key, value):
        for place in places:
            place.deliver(key, value)

    places += [Rendezvous(relay) for _ in range(size)]
    return places


def on_each(items, action):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(action, items))


def connect(size):
    places = meeting_places(size)
    return on_each(range(size), lambda rank: Group(places[rank], rank, size, "127.0.0.1", CPU))


def cancel_once_waiting(rendezvous):
    threading.Thread(
        target=lambda: wait_for(lambda: rendezvous.waiting) and rendezvous.cancel()
    ).start()


def test_the_stand_in_has_only_what_pytorchs_class_has():
    methods = {name for name, value in vars(StandInNccl).items() if callable(value)}
    assert methods <= set(dir(REAL_NCCL))


def test_a_sum_whose_peer_never_comes_ends_with_the_generation(library):
    groups = connect(3)
    assert on_each(groups, lambda group: group.sum_numbers([group.rank, 1])) == [[3, 3]] * 3
    cancel_once_waiting(groups[0].rendezvous)
    with pytest.raises(Cancelled):
        groups[0].sum(torch.ones(4))
    for group in groups:
        group.close()
    if library == "nccl":
        wait_for(lambda: [one.aborts for one in StandInNccl.made] == [1, 1, 1])
    wait_for(lambda: not any(thread.is_alive() for thread in transport._background))


def test_connecting_to_a_peer_that_never_comes_ends_with_the_generation(library):
    place, _ = meeting_places(2)
    cancel_once_waiting(place)
    with pytest.raises(Cancelled):
        Group(place, 1, 2, "127.0.0.1", CPU)
    wait_for(lambda: not any(thread.is_alive() for thread in transport._background))


@pytest.mark.parametrize("library", ["nccl"], indirect=True)
def test_nccl_is_aborted_without_the_scripts_thread_and_its_errors_blame_a_peer(library):
    first, second = connect(2)
    ranks = {one.rank: one for one in StandInNccl.made}
    work = first.start_sum(torch.ones(2))
    first.rendezvous.cancel()
    wait_for(lambda: ranks[0].aborts)
    with pytest.raises(Cancelled):
        first.wait(work)
    ranks[1].error = "COMM_ERROR"
    with pytest.raises(Cancelled, match="NCCL reports COMM_ERROR"):
        second.sum(torch.ones(2))


@pytest.mark.parametrize("library", ["nccl"], indirect=True)
@pytest.mark.parametrize(("gpu", "why"), [(["a", [2, 27, 0]], "share a GPU"), (None, "2.26.2")])
def test_workers_that_nccl_cannot_join_use_gloo_and_say_why(library, monkeypatch, gpu, why):
    monkeypatch.setattr(nccl, "describe_gpu", lambda _: gpu or [threading.get_ident(), [2, 25, 1]])
    groups = connect(2)
    assert on_each(groups, lambda group: group.sum_numbers([1])) == [[2]] * 2
    assert why in groups[0].slow_paths[0]
    assert not StandInNccl.made
    for group in groups:
        group.close()


@pytest.mark.parametrize("library", ["nccl"], indirect=True)
def test_nccl_is_not_aborted_in_the_middle_of_a_launch(library):
    group, _ = connect(2)
    backend = next(one for one in StandInNccl.made if one.rank == 0)
    assert backend.timeout.days > 1
    aborts_in_launch = []

    def allreduce(tensors):
        group.rendezvous.cancel()
        wait_for(lambda: group._transport._backend is None)
        aborts_in_launch.append(backend.aborts)

    backend.allreduce = allreduce
    with pytest.raises(Cancelled):
        group.sum(torch.ones(1))
    wait_for(lambda: backend.aborts)
    assert aborts_in_launch == [0]


def test_buckets_leave_while_backward_is_still_running():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    tensors, events = ModelTensors(model, torch.optim.SGD(model.parameters())), []
    group = SimpleNamespace(size=2, start_sum=lambda _: events.append("sum"), wait=lambda _: None)
    sums, tap = GradientSum(tensors, group, "fp32", 1, 0), GradientTap(tensors)
    for is_last in (False, True):
        sums.begin_pass(is_last)
        tap.backward(model(torch.ones(4)).sum(), 1, lambda n, g: (events.append(n), sums.add(n, g)))
    sums.finish([])
    assert events == [3, 2, 1, 0, 3, "sum", 2, "sum", 1, "sum", 0, "sum"]
