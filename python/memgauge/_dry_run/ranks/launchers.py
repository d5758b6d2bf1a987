"""Makes each launcher start rank 0 alone, on this machine, whatever cluster it was given."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from memgauge import _native
from memgauge._adapters import simulated_gpu
from memgauge._dry_run.patch import Wrapper, as_keywords, wrap
from memgauge._dry_run.ranks import processes, spawn
from memgauge._paths import Path

_ONE_RANK = "the launcher starts one rank; if it counts the GPUs, set their number with --devices"


def install_patches() -> None:
    @wrap("torch.distributed.launcher.api:launch_agent")
    def _torchrun(original: Wrapper, *args: Any, **kwargs: Any) -> dict[int, Any]:
        given = as_keywords(original, args, kwargs)
        config, program = given["config"], given["entrypoint"]
        machines, per_machine = config.max_nodes, config.nproc_per_node
        if callable(program):
            require_devices(per_machine)
            call = functools.partial(_call_as_rank, machines, per_machine, program, given["args"])
            spawn.start_ranks(call, nprocs=machines * per_machine, start_method=config.start_method)
        else:
            arguments = [str(it).replace("${local_rank}", "0") for it in given["args"]]
            _run_rank_zero([program, *arguments], machines, per_machine, {})
        return dict.fromkeys(range(per_machine))

    @wrap("deepspeed.launcher.runner:main")
    def _deepspeed(_: Wrapper, args: Any = None) -> None:
        runner = sys.modules["deepspeed.launcher.runner"]
        options = runner.parse_args(args)
        machines, per_machine = _deepspeed_cluster(runner, options)
        python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
        local_rank = [] if options.no_local_rank else ["--local_rank=0"]
        command = [*python, options.user_script, *local_rank, *options.user_args]
        extra = {"LOCAL_SIZE": str(per_machine), "CROSS_SIZE": str(machines), "CROSS_RANK": "0"}
        _run_rank_zero(command, machines, per_machine, extra)

    # Accelerate counts the GPUs to choose a launcher, which is then one of the two above.
    @wrap("accelerate.commands.launch:launch_command")
    def _accelerate(original: Wrapper, args: Any) -> Any:
        if args.num_processes and not args.cpu:
            require_devices(args.num_processes // (args.num_machines or 1))
        return original(args)

    @wrap("torch.multiprocessing.spawn:start_processes", "torch.multiprocessing")
    def _spawn(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        given = as_keywords(original, args, kwargs)
        # A forked child cannot get more GPUs than its parent has.
        if given.get("start_method") == "fork":
            require_devices(given.get("nprocs", 1))
        return spawn.start_ranks(**given)

    for package in ("lightning.fabric", "lightning_fabric"):
        wrap(f"{package}.utilities.device_parser:_sanitize_gpu_ids")(_check_lightning_devices)
    for package in (
        "lightning.fabric",
        "lightning_fabric",
        "lightning.pytorch",
        "pytorch_lightning",
    ):
        launcher = f"{package}.strategies.launchers.subprocess_script:_SubprocessScriptLauncher"
        wrap(f"{launcher}._call_children_scripts")(_start_lightning_ranks)


def require_devices(count: int) -> None:
    """Has the dry run start again with more GPUs, unless the user chose their number."""
    if simulated_gpu.can_grow_to(count):
        Path(os.environ["MEMGAUGE_RUN_SCRATCH"], "devices").write_text(str(count))
        os._exit(1)


def _variables(rank: int, machines: int, per_machine: int) -> dict[str, str]:
    return dict(_native.rank_variables(rank, machines * per_machine, per_machine))


def _call_as_rank(machines: int, per_machine: int, function: Any, args: Any, rank: int) -> None:
    os.environ.update(_variables(rank, machines, per_machine))
    function(*args)


def _run_rank_zero(
    command: Sequence[str], machines: int, per_machine: int, extra: dict[str, str]
) -> None:
    if machines * per_machine == 1:
        print(f"memgauge: {_ONE_RANK}", file=sys.stderr)
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **_variables(0, machines, per_machine)}
    environment |= {**extra, processes.PER_MACHINE: str(per_machine)}
    if code := subprocess.call(command, env=environment):
        raise SystemExit(code if code > 0 else 128 - code)


def _deepspeed_cluster(runner: Any, options: Any) -> tuple[int, int]:
    """The number of machines, and of ranks on each."""
    import torch

    hosts = runner.fetch_hostfile(options.hostfile)
    is_chosen = options.include or options.exclude
    # `--include localhost:0,1` may name any GPU of a full machine.
    hosts = hosts or {"localhost": 8 if is_chosen else torch.cuda.device_count()}
    slots = runner.parse_inclusion_exclusion(hosts, options.include, options.exclude)
    machines = options.num_nodes if options.num_nodes > 0 else len(slots)
    return machines, options.num_gpus if options.num_gpus > 0 else len(next(iter(slots.values())))


def _check_lightning_devices(original: Wrapper, gpus: list[int], **options: Any) -> Any:
    require_devices(max(gpus, default=0) + 1)
    return original(gpus, **options)


def _start_lightning_ranks(original: Wrapper, launcher: Any) -> None:
    """This process is rank 0. Lightning sets its variables, but starts no other process."""
    per_machine, machines = launcher.num_processes, launcher.num_nodes
    launcher.num_processes, launcher.num_nodes = 1, machines * per_machine
    try:
        original(launcher)
    finally:
        launcher.num_processes, launcher.num_nodes = per_machine, machines
    os.environ[processes.PER_MACHINE] = str(per_machine)
    processes.start.environment = dict(os.environ)
