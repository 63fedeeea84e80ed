"""One model and one data set, trained by `fit`, by DistributedDataParallel or by torchft.

Each process adds the time of each of its updates to a file, which is all that is measured of it.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from pytorch_step import make_weights, mean_loss
from timing import SHAPES
from torch import nn

MLP_BATCH = 64

Loss = Callable[[Any, Any], torch.Tensor]


def make_gpt2(shape_name: str) -> tuple[nn.Module, Any, Loss, int]:
    shape = SHAPES[shape_name]
    config = {
        "n_layer": shape.layers, "n_head": shape.heads, "n_embd": shape.width,
        "n_positions": shape.length, "vocab_size": shape.vocabulary,
    }  # fmt: skip
    weights = {name: nn.Parameter(tensor) for name, tensor in make_weights(config).items()}
    model = nn.Module()
    # In the order of the forward pass, as a model's own modules would have them.
    for name in sorted(weights, key=lambda name: name.startswith("last")):
        model.register_parameter(name.replace(".", "_"), weights[name])
    model.forward = lambda text: mean_loss(config, weights, text)
    data = torch.randint(256, (4096, shape.length + 1))
    return model, data, lambda model, text: model(text), shape.batch


def make_mlp() -> tuple[nn.Module, Any, Loss, int]:
    """It has 0.4 million parameters."""
    layers = (nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    data = torch.utils.data.TensorDataset(torch.randn(4096, 256), torch.randint(10, (4096,)))

    def loss(model: Any, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return nn.Sequential(*layers), data, loss, MLP_BATCH


def batches(data: Any, size: int, device: str) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(data, size, shuffle=True, drop_last=True)
    while True:
        for batch in loader:
            yield (
                [part.to(device) for part in batch] if isinstance(batch, list) else batch.to(device)
            )


def join_ddp(model: nn.Module, optimizer: Any, options: argparse.Namespace) -> tuple[Any, Any]:
    torch.distributed.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        init_method=f"file://{options.folder}/store",
        rank=options.rank,
        world_size=options.workers,
    )
    return nn.parallel.DistributedDataParallel(model), optimizer


def join_torchft(model: nn.Module, optimizer: Any, options: argparse.Namespace) -> tuple[Any, Any]:
    import torchft

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=10)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=options.lighthouse,
        replica_id=f"replica-{options.rank}",
    )
    options.store = store  # It must outlive the manager.
    return torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["halfstep", "ddp", "torchft"])
    parser.add_argument("shape", choices=["mlp", *SHAPES])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, help="over all workers; default the shape's")
    parser.add_argument("--fp16", action="store_true", help="under autocast, with a loss scale")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lighthouse")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, data, loss, batch = make_mlp() if options.shape == "mlp" else make_gpt2(options.shape)
    batch = options.batch or batch
    model.to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    times = (options.folder / f"times-{os.getpid()}").open("w", buffering=1)

    def note_time(*_: object) -> None:
        peak = torch.cuda.max_memory_allocated() if options.device == "cuda" else 0
        print(time.time(), peak, file=times)

    optimizer.register_step_post_hook(note_time)
    if options.system == "halfstep":
        from halfstep.torch import fit

        recipe = "fp16_autocast" if options.fp16 else "fp32"
        job = {"steps": 10**9, "batch": {"size": batch}, "precision": {"recipe": recipe}}
        fit(model, optimizer, data, loss, job=job | {"checkpoint": {"every_steps": 0}})
    join = join_ddp if options.system == "ddp" else join_torchft
    wrapped, stepper = join(model, optimizer, options)
    scaler = torch.amp.GradScaler(options.device, enabled=options.fp16)
    for share in batches(data, batch // options.workers, options.device):
        stepper.zero_grad()
        with torch.autocast(options.device, torch.float16, enabled=options.fp16):
            value = loss(wrapped, share)
        scaler.scale(value).backward()
        scaler.step(stepper)
        scaler.update()


if __name__ == "__main__":
    main()
