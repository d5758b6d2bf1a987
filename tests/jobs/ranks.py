"""Four ranks of unequal memory, which use every tool at once. Each writes what it saw as JSON."""

import json
import os
from pathlib import Path

import lightning.pytorch as pl
import memgauge
import torch
import torch.distributed as dist
from memgauge.compat.mindspeed import MemoryProfiler, MemoryProfilerConfig
from memgauge.compat.nemo import MemoryMonitor, MemoryProfileCallback, reduce_value
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("gloo")
rank, seen = dist.get_rank(), {}
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
SIZE = [100_000_001, 200_000_003, 700_000_007, 300_000_005][rank]


def collectives():
    """By the process group's own count, whatever function ran them."""
    return dist.group.WORLD._get_sequence_number_for_group()


# Rank 3 can write nothing.
Path("file").touch()
out = "file/out" if rank == 3 else "out"
profiler = MemoryProfiler(mesh=mesh)
profiler.reset(MemoryProfilerConfig(True, 1, 3, f"{out}/mindspeed", [1, 3], mem_info=True))
window = memgauge.Window(2, 3, ranks=[0, 2, 3])
with memgauge.Session(out, aggregate_every=2, window=window) as session:
    start, seen["steps"], seen["counts"] = collectives(), [], []
    for _ in range(6):
        profiler.step()
        torch.empty(SIZE, dtype=torch.uint8)
        seen["steps"].append(session.step())
        seen["counts"].append(collectives() - start)
profiler.reset(MemoryProfilerConfig())

start = collectives()
seen["reduced"] = [reduce_value((1 << 40) + rank, it) for it in ("sum", "min", "max", "mean")]
seen["mixed"] = reduce_value(0.5 if rank else 2, "sum")
seen["reductions"] = collectives() - start


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        torch.empty(SIZE, dtype=torch.uint8)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Counted(MemoryMonitor):
    def on_train_batch_end(self, *arguments):
        start = collectives()
        super().on_train_batch_end(*arguments)
        seen.setdefault("nemo_counts", []).append(collectives() - start)


keys = {"allocated_bytes.all.peak": "peak"}
if rank == 1:
    keys = {"active_bytes.all.current": "only_here", **keys}
trainer = pl.Trainer(
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_steps=5,
    callbacks=[Counted(keys, 2), MemoryProfileCallback("nemo", ranks=[2])],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4)))
seen["nemo"] = {name: value.item() for name, value in trainer.callback_metrics.items()}
Path(f"seen-{rank}.json").write_text(json.dumps(seen))
