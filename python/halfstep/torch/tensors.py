"""The tensors of a model and its optimizer, by name, and what cannot be trained."""

import inspect
import itertools
from typing import Any

import torch

from ..errors import Invalid
from .batches import SIXTEEN_BITS
from .fingerprints import fingerprint

PARALLEL_WRAPPERS = {
    "DataParallel": "DataParallel",
    "DistributedDataParallel": "DistributedDataParallel",
    "FSDPModule": "FSDP",
    "FullyShardedDataParallel": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
}
WHOLE_MODEL = "each worker holds the whole model and its optimizer on one device"


def plain_name(name: str) -> str:
    """Without the part that torch.compile adds, so that a checkpoint fits either way."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def uncompiled(model: torch.nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def _class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def refuse_unsupported(model: Any, optimizer: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a {type(model).__name__}, but must be a torch.nn.Module")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Invalid(f"the optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer")
    for module in model.modules():
        if wrappers := _class_names(module).intersection(PARALLEL_WRAPPERS):
            kind = PARALLEL_WRAPPERS[min(wrappers)]
            raise Invalid(
                f"the model is under {kind}, but {WHOLE_MODEL}, and Halfstep sums the gradients "
                "itself; give it the bare model"
            )
    if "ZeroRedundancyOptimizer" in _class_names(optimizer):
        raise Invalid(f"the optimizer is sharded, but {WHOLE_MODEL}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise Invalid(
            f"{type(optimizer).__name__} needs a closure, to compute the loss again within its "
            "step, but an update must need only the summed gradient; choose another optimizer"
        )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if "DTensor" in _class_names(tensor):
            raise Invalid(f"{name} is sharded, as by FSDP or tensor parallelism, but {WHOLE_MODEL}")
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Invalid(f"{name} has no values yet; load them, or run one batch through first")


class ModelTensors:
    """Sorts a model's tensors into trained, frozen and buffers. Tied ones come once.

    Trained parameters of 16 bits are widened for good, as they are the FP32 masters.
    """

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        parameters = {plain_name(name): p for name, p in model.named_parameters()}
        known = {id(parameter) for parameter in parameters.values()}
        updated = [p for group in optimizer.param_groups for p in group["params"]]
        if not any(id(parameter) in known for parameter in updated):
            raise Invalid("the optimizer has none of the model's parameters; make it from them")
        # Such as a temperature that the loss function has.
        parameters |= {f"(optimizer).{i}": p for i, p in enumerate(updated) if id(p) not in known}
        is_updated = {id(parameter) for parameter in updated if parameter.requires_grad}
        self.trained = {name: p for name, p in parameters.items() if id(p) in is_updated}
        self.frozen = {name: p for name, p in parameters.items() if id(p) not in is_updated}
        self.buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
        in_optimizer, self._updated = set(map(id, updated)), len(updated)
        self._idle = [name for name, p in self.frozen.items() if id(p) in in_optimizer]
        if not self.trained:
            raise Invalid(
                "none of the optimizer's parameters has requires_grad set; "
                "unfreeze what is to be trained"
            )
        self.device: torch.device = next(iter(self.trained.values())).device
        if self.device.type not in ("cpu", "cuda"):
            raise Invalid(f"the model is on {self.device}, but must be on a CPU or a CUDA device")
        for name, parameter in self.trained.items():
            if parameter.device != self.device:
                raise Invalid(
                    f"{name} is on {parameter.device} and others on {self.device}, as in pipeline "
                    f"stages, but {WHOLE_MODEL}"
                )
            if parameter.is_complex():
                raise Invalid(f"{name} is complex; keep it as torch.view_as_real gives it")
            parameter.grad = None
            if parameter.dtype in SIXTEEN_BITS:
                parameter.data = parameter.data.float()

        # Frozen weights may change with each step too, as a teacher that is a running mean does. So
        # they are part of the state, unless they are a large base such as LoRA's.
        is_plain = all(type(p) is torch.nn.Parameter for p in self.frozen.values())
        is_small = self.count(frozen=True) <= 2 * self.count(frozen=False)
        self.stored_frozen = self.frozen if is_plain and is_small else {}
        self.unstored = [] if self.stored_frozen else list(self.frozen.values())

    def stored(self) -> dict[str, dict[str, torch.Tensor]]:
        """The model's tensors that are part of its state, by the sections of a checkpoint."""
        return {"master": self.trained, "buffer": self.buffers, "frozen": self.stored_frozen}

    def refuse_late_training(self) -> None:
        for name in self._idle:
            if self.frozen[name].requires_grad:
                raise Invalid(
                    f"{name} was frozen when the job began, and cannot be trained later; leave it "
                    "trainable at the start, and freeze it in on_train_begin"
                )
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != self._updated:
            raise Invalid("the optimizer has been given more parameters, which a job cannot follow")

    def count(self, frozen: bool) -> int:
        return sum(p.numel() for p in (self.frozen if frozen else self.trained).values())

    def describe(self) -> dict[str, str]:
        """The fields of ScriptSpec by which the model and the optimizer are known again."""
        stored = self.model.state_dict(keep_vars=True).values()
        is_stored = {id(tensor) for tensor in stored}
        shapes = [
            (kind, name, tuple(tensor.shape))
            for kind, tensors in enumerate((self.trained, self.frozen, self.buffers))
            for name, tensor in tensors.items()
            if tensors is not self.buffers or id(tensor) in is_stored
        ]
        names = {id(parameter): name for name, parameter in self.trained.items()}
        groups = [
            sorted(names[id(p)] for p in group["params"] if id(p) in names)
            for group in self.optimizer.param_groups
        ]
        model = f"{type(uncompiled(self.model)).__name__} with {self.count(False):,} trained"
        frozen = f"{self.count(True):,} ({fingerprint(self.frozen.values())})"
        return {
            "model": f"{model} parameters ({fingerprint(shapes)})",
            "frozen_weights": frozen if self.frozen else "",
            "optimizer": f"{type(self.optimizer).__name__} ({fingerprint(groups)})",
        }
