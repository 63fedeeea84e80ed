"""The peer for recovery: data-parallel steps under torchrun, which restarts them from a checkpoint.

usage: torchrun ... pytorch_elastic.py JOB.json FOLDER
Rank 1 writes the time and its process id to FOLDER/steps after each step.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from pytorch_step import make_weights, mean_loss
from torch import distributed


def main() -> None:
    job, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    # The store outlives a restart, with the dead ranks' addresses in it.
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    own = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=own, rank=rank, world_size=size)
    torch.manual_seed(0)
    config = job["model"]["config"]
    saved = torch.load(folder / "saved") if (folder / "saved").exists() else None
    weights = saved["weights"] if saved else make_weights(config)
    optimizer = torch.optim.AdamW(weights.values(), lr=job["optimizer"]["lr"], fused=True)
    if saved:
        optimizer.load_state_dict(saved["optimizer"])
    for step in range(1, 10**9):
        text = torch.randint(256, (job["batch"]["size"] // size, config["n_positions"] + 1))
        mean_loss(config, weights, text).backward()
        for weight in weights.values():
            distributed.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 1:
            with (folder / "steps").open("a") as log:
                log.write(f"{time.time()} {os.getpid()}\n")
        elif step % 10 == 0:
            torch.save({"weights": weights, "optimizer": optimizer.state_dict()}, folder / "part")
            (folder / "part").replace(folder / "saved")


if __name__ == "__main__":
    main()
