"""Starts the ranks that are played, and knows which of them still run.

The ranks of a job share a folder. A file in its `started` claims a rank, and holds its process id.
`memgauge dry-run` reads those files too, and waits for every process that they name.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from memgauge import _native
from memgauge._adapters import simulated_gpu
from memgauge._paths import Path

# The folder of the job that this process is a rank of.
FOLDER = "MEMGAUGE_RUN_RANKS"
# The number of ranks on a machine. It is set if running this program again starts a rank.
PER_MACHINE = "MEMGAUGE_RUN_RANKS_PER_MACHINE"

_MAX_PROCESSES = 32


@dataclass
class Start:
    """The working folder and the environment with which a rank's program starts."""

    folder: str
    environment: dict[str, str]


start = Start(os.getcwd(), dict(os.environ))

# A `Popen` that is dropped while its process runs gives a warning.
_children: list[subprocess.Popen[bytes]] = []


def new_job() -> str:
    job = tempfile.mkdtemp(prefix="ranks-", dir=os.environ["MEMGAUGE_RUN_SCRATCH"])
    for name in ("started", "waiting", "messages"):
        os.mkdir(os.path.join(job, name))
    return job


def folder() -> Path | None:
    """It is None if this rank is played alone."""
    return Path(os.environ[FOLDER]) if FOLDER in os.environ else None


def open_folder(rank: int, world_size: int) -> Path | None:
    """Like `folder`, but rank 0 makes one if it can start other ranks."""
    if FOLDER not in os.environ and PER_MACHINE in os.environ and rank == 0 and world_size > 1:
        os.environ[FOLDER] = new_job()
    return folder()


def join(rank: int, world_size: int) -> None:
    """Called when this process joins its default group."""
    if job := folder():
        set_pid(job, rank, os.getpid())
        (job / "has-group").touch()
        set_is_control(rank == 1)
        if world_size > 1:
            play(1)


def set_is_control(is_control: bool) -> None:
    """The capture of a control rank is kept only if it differs from rank 0's."""
    _native.set_fact(None, "control_rank", str(int(is_control)))


def set_pid(job: Path, rank: int, pid: int) -> None:
    (temporary := job / f"pid-{os.getpid()}-{rank}").write_text(str(pid))
    temporary.replace(job / "started" / str(rank))


def played() -> set[int]:
    job = folder()
    return set(map(int, os.listdir(job / "started"))) if job else set()


def has_ended(rank: int) -> bool:
    """A rank that is claimed, but has no process yet, has not."""
    try:
        pid = Path(os.environ[FOLDER], "started", str(rank)).read_text()
        return bool(pid) and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except OSError:
        return True


def play(rank: int) -> None:
    """Starts a rank, unless it has been started or cannot be."""
    if not (job := folder()) or rank in (ranks := played()):
        return
    if len(ranks) >= _MAX_PROCESSES:
        return simulated_gpu.note(f"Only the first {_MAX_PROCESSES} kinds of rank were played.")
    with contextlib.suppress(FileExistsError):
        (job / "started" / str(rank)).touch(exist_ok=False)
        # Otherwise the parent that called `torch.multiprocessing.spawn` sees the claim.
        if PER_MACHINE in os.environ:
            set_pid(job, rank, _run_again(rank, int(os.environ[PER_MACHINE])))


def _run_again(rank: int, per_machine: int) -> int:
    """Returns the process id, or 0 if this program cannot be run again."""
    machine, local_rank = divmod(rank, per_machine)
    numbers = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": machine}
    numbers |= {"ROLE_RANK": rank, "NODE_RANK": machine, "CROSS_RANK": machine}
    environment = {**start.environment, FOLDER: os.environ[FOLDER]}
    environment |= {k: str(v) for k, v in numbers.items() if k in environment or k == "RANK"}
    arguments = [
        re.sub(r"^(--local[-_]rank=)\d+$", rf"\g<1>{local_rank}", it) for it in sys.orig_argv[1:]
    ]
    if sys.argv[:1] in (["-"], [""]):
        return 0
    child = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=start.folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if "MEMGAUGE_RUN_QUIET_RANKS" in os.environ else None,
    )
    _children.append(child)
    return _children[-1].pid
