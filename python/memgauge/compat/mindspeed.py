"""A replacement for MindSpeed-MM's memory profiler.

`docs/replacing-other-tools.md` lists the differences.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from memgauge import _arguments, _native
from memgauge._adapters import device_mesh, pytorch
from memgauge._guard import catch_errors
from memgauge._paths import Path
from memgauge._windows.history import History
from memgauge.compat._statistics import StatisticsReader

__all__ = ["MemoryProfiler", "MemoryProfilerConfig", "memory_profiler"]


@dataclass
class MemoryProfilerConfig:
    """The configuration for `MemoryProfiler.reset`. Any object with these attributes also works."""

    enable: bool = False
    start_step: int = 1
    end_step: int = 2
    save_path: str = "./memory_snapshot"
    dump_ranks: list[int] | None = field(default_factory=lambda: [0])
    stacks: str = "all"
    max_entries: int | None = None
    mem_info: bool = False

    def __post_init__(self) -> None:
        if self.enable:
            _check(self)


def _check(config: Any) -> None:
    _arguments.whole(
        "end_step", config.end_step, _arguments.whole("start_step", config.start_step, 0)
    )
    _arguments.folder("save_path", config.save_path)
    _arguments.ranks("dump_ranks", config.dump_ranks)
    _arguments.wants_cpp_stacks(config.stacks)
    _arguments.optional_whole("max_entries", config.max_entries, 1)


class MemoryProfiler:
    """Records memory from step `start_step` to step `end_step`, and writes a snapshot.

    Each call of `step()` counts as one step. `mesh` is an optional `DeviceMesh`. It provides the
    ranks for the `mem_info` line if neither MindSpeed nor Megatron has a parallel state.
    """

    enable: bool
    start_step: int
    end_step: int
    save_path: str
    dump_ranks: list[int] | None
    stacks: str
    max_entries: int | None
    mem_info: bool

    def __init__(self, *, mesh: Any = None) -> None:
        vars(self).update(vars(MemoryProfilerConfig()))
        self.current_step = 0
        self._mesh = _checked_mesh(mesh)
        self._statistics = StatisticsReader()
        self._is_open = False
        self._history: History | None = None

    def reset(self, config: Any = None, *, mesh: Any = None) -> None:
        """Applies a new configuration. If it has `enable` set, this call counts as step 0."""
        names = [each.name for each in dataclasses.fields(MemoryProfilerConfig)]
        # The `tools.json` of MindSpeed-MM 2.1 has no `mem_info`.
        lacking = [it for it in names if it != "mem_info" and not hasattr(config, it)]
        if config is not None and lacking:
            raise TypeError(f"config must have the attributes {', '.join(lacking)}")
        if config is not None and config.enable:
            _check(config)
        self._mesh = self._mesh if mesh is None else _checked_mesh(mesh)
        self.stop()
        if config is None:
            return
        vars(self).update({name: getattr(config, name, False) for name in names})
        if self.mem_info:
            self._statistics.start()
        else:
            self._statistics.stop()
        if self.enable:
            self.current_step = 0
            with catch_errors(f"write a snapshot into {self._folder()}"):
                self._folder().mkdir(parents=True, exist_ok=True)
            self.step()

    def step(self) -> None:
        """Call this once in each iteration."""
        with catch_errors("record the memory history"):
            if self._history:
                self._history.dump_if_oom()
            if self.enable and self.current_step == self.start_step:
                self._open()
        if self.enable and self.current_step == self.end_step:
            self.stop()
        if self.mem_info:
            with catch_errors("print the memory peaks"):
                self._print_peaks()
        self.current_step += 1

    def stop(self) -> None:
        """Writes the snapshot if steps are being recorded, and sets `enable` to False."""
        was_open, self._is_open, self.enable = self._is_open, False, False
        with catch_errors("finish the memory history"):
            if self._history:
                self._history.finish()
            elif was_open and pytorch.rank() == 0 and self.dump_ranks:
                _print(
                    f"Ranks {list(self.dump_ranks)} dump their memory snapshots to {self.save_path}"
                )
        self._history = None

    def _folder(self) -> Path:
        return _arguments.folder("save_path", self.save_path)

    def _open(self) -> None:
        # Read the rank now, because the process group may be destroyed before the dump.
        self._is_open, rank, folder = True, pytorch.rank(), self._folder()
        if not self._history and (self.dump_ranks is None or rank in self.dump_ranks):
            cpp_stacks = self.stacks == "all"
            self._history = History(
                self.max_entries, cpp_stacks, lambda _: _save(self._history, folder, rank)
            )

    def _print_peaks(self) -> None:
        rank, (reserved, allocated) = pytorch.rank(), self._statistics.take_peaks()
        framework = device_mesh.from_framework()
        coordinates = framework or (self._mesh is not None and device_mesh.from_mesh(self._mesh))
        pairs = {
            "step": self.current_step,
            "global_rank": rank,
            # Only the profiler of the Megatron backend prints this.
            **({"pp_rank": framework["pp"][0]} if "pp" in framework else {}),
            "tp_rank": coordinates.get("tp", (0,))[0] if coordinates else 0,
            "dp_rank": _data_parallel_rank(coordinates) if coordinates else rank,
            "max_memory_reserved": reserved,
            "max_memory_allocated": allocated,
        }
        _print(", ".join(f"{label}: {value}" for label, value in pairs.items()))


def _save(history: History | None, folder: Path, rank: int) -> None:
    stem = time.strftime("snapshot_%Y-%m-%d-%H-%M")
    path = Path(_native.unused_name(folder, stem, f"_{rank}.pickle"))
    if history and history.save(path) and rank == 0:
        _print(f"Memory snapshot dumped to {path}")


# What `_record` has started. MindSpeed-MM's manual has users import the next three functions.
_recorded: list[History] = []


def _record(stacks: str = "all", max_entries: int = sys.maxsize) -> None:
    """Starts to record, for code that has no steps. It does nothing if it has started already."""
    cpp_stacks = _arguments.wants_cpp_stacks(stacks)
    limit = _arguments.optional_whole("max_entries", max_entries, 1)
    with catch_errors("record the memory history"):
        if not _recorded:
            _recorded.append(History(limit, cpp_stacks, lambda _: None))


def _dump(dump_path: str = "./memory_snapshot", dump_ranks: list[int] | None = None) -> None:
    """Writes what `_record` has recorded. Without that, it writes only the blocks that are live."""
    folder, rank = _arguments.folder("dump_path", dump_path), pytorch.rank()
    ranks = _arguments.ranks("dump_ranks", dump_ranks)
    with catch_errors(f"write a snapshot into {folder}"), contextlib.ExitStack() as last:
        if ranks is None or rank in ranks:
            if not _recorded:
                _record("python")
                last.callback(_stop)
            folder.mkdir(parents=True, exist_ok=True)
            _save(_recorded[0], folder, rank)


def _stop() -> None:
    """Ends what `_record` has started."""
    with catch_errors("finish the memory history"):
        while _recorded:
            _recorded.pop().close()


def _checked_mesh(mesh: Any) -> Any:
    if mesh is not None and not getattr(mesh, "mesh_dim_names", None):
        raise TypeError(f"mesh must be a DeviceMesh with mesh_dim_names, not {mesh!r}")
    return mesh


def _data_parallel_rank(coordinates: device_mesh.Coordinates) -> int:
    """Returns the data-parallel rank, which may span axes like `dp_replicate` and `dp_shard`."""
    if "dp" in coordinates:
        return coordinates["dp"][0]
    rank = 0
    for name, (index, size) in coordinates.items():
        if name.startswith(("dp", "fsdp", "replicate", "shard")):
            rank = rank * size + index
    return rank


def _print(line: str) -> None:
    """Prints the line in one write, so that the lines of different ranks do not mix."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


memory_profiler = MemoryProfiler()
