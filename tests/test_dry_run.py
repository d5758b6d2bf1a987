"""`memgauge dry-run`: its verdict, its ranks, and all that it must leave alone."""

import json
import socket

import pytest
import torch
from manual import assert_shows, transcripts
from support import MEMGAUGE, ROOT, MiB, cli, warnings

GiB = 1 << 30


def tree(folder):
    files = (it for it in folder.rglob("*") if it.is_file() and "memgauge-out" not in it.parts)
    return {str(it.relative_to(folder)): it.read_bytes() for it in files}


@pytest.mark.slow
def test_llama_3_8b_fits_an_h100_at_2048_tokens_and_not_at_8192(job):
    command = [MEMGAUGE, "dry-run", "--gpu", "h100", ROOT / "examples/llama3_8b.py", "--tokens"]
    ((_, shown),) = transcripts([ROOT / "docs/dry-run.md"])
    assert_shows(shown, job.check(0, [*command, "2048"]).stdout)
    device = job.gpu()
    # Each of the model's parameters takes 2 bytes in bfloat16, and AdamW keeps two moments.
    weights = 2 * 8_030_261_248
    kinds = {kind["name"]: kind["bytes"] for kind in device["kinds"]}
    assert kinds["parameters"] == weights
    assert kinds["optimizer_state"] == pytest.approx(2 * weights, abs=MiB)
    # The activations of 2,048 tokens take about as much as the gradients that replace them.
    assert device["peak_requested_bytes"] == pytest.approx(4 * weights, rel=0.01)
    assert device["holders"][0]["site"]["code"] == "optimizer.step()"

    assert "It does not fit on NVIDIA H100" in job.check(1, [*command, "8192"]).stdout
    assert job.gpu()["fit"]["fits"] is False


def test_the_overhead_counts_against_the_capacity_and_is_shown_apart(job):
    job.write("kept = spike(3000, 'cuda')")
    result = job.dry_run("--capacity=4GiB")
    assert "768 MiB  allowed for the CUDA context" in result.stdout
    assert f"This holds for torch {torch.__version__.split('+')[0]}." in result.stdout
    assert "between" not in result.stdout
    assert job.gpu()["fit"] == {
        "fits": True,
        "overhead_bytes": 768 * MiB,
        "spare_bytes": 328 * MiB,
        **dict.fromkeys(("needed_bytes", "min_needed_bytes", "max_needed_bytes"), 3768 * MiB),
        "torch_version": torch.__version__,
    }
    job.dry_run("--capacity=4GiB", "--overhead=1GiB")
    assert job.gpu()["fit"]["spare_bytes"] == 72 * MiB


def test_like_takes_the_gpu_and_the_overhead_from_a_capture(job):
    job.write("""
        kept, gpu = spike(100, "cuda"), torch.cuda.get_device_properties(0)
        print(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, *torch.cuda.mem_get_info())
        spike(5000, "cuda")
    """)
    options = ("--gpu", "NVIDIA A100 80GB PCIe", "--capacity=4GiB", "--overhead=900MiB")
    first = job.dry_run(*options, "--out=first", code=1).stdout.splitlines()[0]
    assert first == f"NVIDIA A100 80GB PCIe 8 0 108 {3096 * MiB} {4 * GiB}"
    job.cold = True
    command = [MEMGAUGE, "dry-run", "--like=first"]
    assert job.check(1, [*command, "job.py"]).stdout.splitlines()[0] == first
    assert "It fits" in job.check(0, [*command, "--capacity=6GiB", "job.py"]).stdout
    # That run had no NCCL, so its overhead is not the whole of a distributed job's.
    job.write(
        "torch.distributed.init_process_group(); torch.distributed.all_reduce(spike(1, 'cuda'))"
    )
    job.check(0, [*command, "--world-size=2", "--rank=0", "job.py"])
    assert job.gpu()["fit"]["overhead_bytes"] == (900 + 544) * MiB


def test_like_refuses_a_capture_with_no_gpu(job):
    result = cli("dry-run", "--like", ROOT / "tests/fixtures/version-1.memgauge", "job.py")
    assert (result.returncode, "describes no NVIDIA GPU" in result.stderr) == (2, True)


def test_a_job_that_fails_for_another_reason_gets_no_verdict(job):
    result = job.write("kept = spike(1, 'cuda'); 1 / kept.sum().item()").dry_run(code=1)
    assert "No verdict" in result.stdout
    assert "it may depend on a value read from the GPU" in result.stdout
    assert job.gpu()["fit"]["fits"] is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpu a100", "a100-40gb, a100-80gb"),
        ("--gpu z9", "set --capacity"),
        ("--gpu h100 --rank 8 --world-size 8", "below --world-size"),
        ("--gpu h100 --capacity 100MB", "lower --overhead"),
        ("--gpu h100 --capacity lots", "not a size"),
        ("", "--gpu"),
        ("--like missing.memgauge", "no such file"),
        ("--gpu h100 --capacity 8GiB --like /", "--like"),
    ],
)
def test_bad_options_are_refused_by_cause(job, options, cause):
    result = cli("dry-run", *options.split(), job.write("").script)
    assert (result.returncode, result.stdout, cause in result.stderr.lower()) == (2, "", True)


@pytest.mark.cold
def test_with_a_torch_that_has_no_cuda_it_says_what_to_install(job):
    # PyPI has no CPU-only build for Linux. This is the real package with that build's version.
    (job.folder / "torch").mkdir()
    for entry in (ROOT / torch.__path__[0]).iterdir():
        if entry.name not in ("version.py", "__pycache__"):
            (job.folder / "torch" / entry.name).symlink_to(entry)
    version = (ROOT / torch.version.__file__).read_text() + "\ncuda = None\n"
    (job.folder / "torch/version.py").write_text(version)
    result = job.write("print('ran')").dry_run(code=2)
    assert result.stdout == ""
    assert "pip install --force-reinstall torch" in result.stderr


def test_one_rank_of_ddp_is_played_though_the_script_asks_for_nccl(job):
    result = job.write("""
        import datetime, json, torch.distributed as dist
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=datetime.timedelta(minutes=9), device_id=device)
        on_the_side = dist.new_group(backend="gloo")
        dist.new_group([0, 1], backend="nccl")
        names, seed = [None] * dist.get_world_size(), [42]
        dist.all_gather_object(names, "me"), dist.broadcast_object_list(seed), dist.barrier()
        dist.all_reduce(torch.ones(1), group=on_the_side)
        print(json.dumps([dist.get_rank(), len(names), names[0], seed]))
        model = torch.nn.Linear(1024, 4096, bias=False)
        model = torch.nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[device])
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        while True:
            model(torch.ones(1, 1024, device=device)).sum().backward()
            optimizer.step()
    """).dry_run("--world-size=64", "--rank=21")
    assert (json.loads(result.stdout.splitlines()[0]), warnings(result)) == (
        [21, 64, "me", [42]],
        [],
    )
    device = job.gpu()
    assert (device["rank"], device["device_index"], device["steps"]) == (21, 5, 3)
    (bucket,) = (it for it in device["holders"] if "DistributedDataParallel" in it["site"]["code"])
    assert bucket["bytes"] == 2 * 16 * MiB


def test_an_fsdp2_rank_holds_its_share(job):
    job.write("""
        from torch.distributed._composable.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cuda", (2, 8), mesh_dim_names=("replicate", "shard"))
        with torch.device("meta"):
            layers = [torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)]
        model = torch.nn.Sequential(*layers)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            model(torch.ones(1, 4096, device="cuda")).sum().backward()
            optimizer.step()
    """).dry_run("--world-size=16", "--rank=9")
    by_code = {it["site"]["code"]: it["bytes"] for it in job.gpu()["holders"]}
    assert by_code['model.to_empty(device="cuda")'] == 8 * 64 * MiB // 8
    kinds = {it["name"]: it["bytes"] for it in job.gpu()["kinds"]}
    # One layer's weight is gathered at the peak.
    assert (kinds["parameters"], kinds["optimizer_state"]) == ((64 + 64) * MiB, 128 * MiB)
    assert not job.gpu()["kinds_inferred"]


@pytest.mark.cold
def test_what_it_saved_can_be_opened_lazily_and_nothing_is_received(job):
    job.write("""
        import safetensors, safetensors.torch, torch.distributed.checkpoint as dcp
        state = {"weight": torch.ones(4, device="cuda")}
        safetensors.torch.save_file(state, "new.safetensors")
        with safetensors.safe_open("new.safetensors", "pt") as file:
            assert file.keys() == ["weight"]
        torch.distributed.init_process_group("nccl")
        dcp.async_save(state, checkpoint_id="shards").staging_completion.result()
        assert torch.distributed.recv_object_list(objects := [None], src=0) == 0
    """).dry_run("--world-size=2", "--rank=1")
    assert not (job.folder / "new.safetensors").exists()


@pytest.mark.parametrize("faults", ["", "overlay"])
@pytest.mark.cold
def test_no_checkpoint_is_overwritten_deleted_or_left_behind(job, faults):
    save = """
        import fsspec, io, pathlib, shutil, tempfile
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file, save_file
        state = {"weight": torch.full([4], 7.0, device=sys.argv[1])}
        torch.save(state, "plain.pt"), torch.save(state, pathlib.Path("odd-name"))
        with open("opened.bin", "wb") as file:
            torch.save(state, file)
        with pathlib.Path("by-path.dat").open("wb") as file:
            torch.save(state, file)
        torch.save(state, "atomic.tmp"), os.replace("atomic.tmp", "atomic")
        torch.save(state, buffer := io.BytesIO())
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            file.write(buffer.getvalue())
        shutil.move(file.name, "last.ckpt")
        disk = fsspec.filesystem("file")
        with disk.transaction, disk.open(f"run-{sys.argv[2]}.ckpt", "wb") as file:
            file.write(buffer.getvalue())
        shutil.copy2(f"run-{sys.argv[2]}.ckpt", "best.ckpt")
        os.makedirs(folder := f"run/checkpoint-{sys.argv[2]}")
        save_file(state, f"{folder}/model.safetensors"), save_file(state, "run/model.safetensors")
        for each in (folder, "run"):
            pathlib.Path(each, "config.json").write_text(sys.argv[2])
        dcp.save(state, checkpoint_id="sharded")
        assert os.path.getsize("atomic") and "weight" in load_file(f"{folder}/model.safetensors")
        print(torch.load("atomic", weights_only=True)["weight"].tolist())
    """
    rotate = """
        if sys.argv[1] == "cuda":
            torch.save(state, "new.pt")
            dcp.async_save(state, checkpoint_id="sharded").result()
            shutil.rmtree("run/checkpoint-1"), os.remove("plain.pt"), os.rename("odd-name", "old")
            open("log.txt", "w").write("trained")
    """
    assert job.write(save + rotate).python("cpu", "1").stdout == "[7.0, 7.0, 7.0, 7.0]\n"
    before = tree(job.folder)
    result = job.dry_run(arguments=["cuda", "2"], env={"MEMGAUGE_FAULT": faults})
    assert result.stdout.startswith("[7.0, 7.0, 7.0, 7.0]\n")
    assert tree(job.folder) == before
    assert not (job.folder / "run/checkpoint-2").exists()


def test_no_tracker_hears_of_it_even_if_the_script_insists(job):
    pytest.importorskip("wandb", reason="the trackers are installed only in the main environment")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        job.write(f"""
            import mlflow, wandb
            wandb.login(key="0" * 40)
            wandb.init(project="p", mode="online").log({{"loss": 0}})
            mlflow.set_tracking_uri("{address}")
            with mlflow.start_run():
                mlflow.log_metric("loss", spike(1, "cuda").sum().item())
        """).dry_run(env={"WANDB_BASE_URL": address, "WANDB_ERROR_REPORTING": "false"}, timeout=100)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(tree(job.folder)) == ["job.py"]


def test_a_job_that_never_uses_the_gpu_is_told_so(job):
    assert "put nothing on the GPU" in job.write("spike(1)").dry_run().stderr


def test_a_transformers_trainer_gets_through_its_evaluation(job):
    result = job.write(f"""
        sys.path.append({str(ROOT / "tests")!r})
        import transformers.integrations.hub_kernels
        from training import trainer_of
        trainer = trainer_of("cuda", "out", [], lambda: None, eval_strategy="steps", eval_steps=2)
        trainer.model.forward = lambda x, labels: {{
            "loss": (logits := x @ trainer.model.weight).sum(), "logits": logits
        }}
        trainer.compute_metrics = lambda it: print("shape", it.predictions.shape) or {{}}
        trainer.train()
    """).dry_run()
    assert "shape (8, 8)" in result.stdout
    assert "That covers 3 steps. A later evaluation" in result.stdout
    found = job.report()
    assert [it["device_type"] for it in found["devices"]] == ["cuda", "cpu"]
    assert not any("kernel" in it or "cuDNN" in it for it in found["notes"])
