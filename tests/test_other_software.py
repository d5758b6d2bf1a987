"""What we assume of drivers, NVML and PyTorch's settings, where it is easy to assume wrongly."""

import json
import pickle

from support import PRELUDE, MiB, cli, inspect, report, warnings

GiB = 1024 * MiB


def failed_snapshot(path, file, free_bytes, settings=""):
    """Five small blocks pin five large segments, and then a request for 2000 MiB fails."""
    frames = [{"filename": file, "name": "train", "line": 7}]
    events, segments = [], []

    def event(action, address, size, **more):
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "frames": frames}
        events.append({**entry, **more})

    large, small = 1100 * MiB, 50 * MiB
    for start in range(2 * GiB, 12 * GiB, 2 * GiB):
        event("segment_alloc", start, large + small)
        for action in ("alloc", "free_requested", "free_completed"):
            event(action, start, large + small)
        event("alloc", start, large), event("alloc", start + large, small)
        pin = {"address": start + large, "size": small, "requested_size": small, "frames": frames}
        hole = {"address": start, "size": large, "requested_size": large, "frames": []}
        blocks = [{**hole, "state": "inactive"}, {**pin, "state": "active_allocated"}]
        segments.append({"address": start, "total_size": large + small, "blocks": blocks})
    for segment in segments:
        segment.update(device=0, stream=0, segment_type="large")
        event("free_requested", segment["address"], large)
        event("free_completed", segment["address"], large)
    event("oom", 0, 2000 * MiB, device_free=free_bytes)
    snapshot = {"segments": segments, "device_traces": [events]}
    snapshot["allocator_settings"] = {"PYTORCH_CUDA_ALLOC_CONF": settings}
    path.write_bytes(pickle.dumps(snapshot))
    return path


def test_a_request_that_fails_with_memory_free_names_a_cap_only_if_one_is_recorded(tmp_path):
    def message(settings):
        path = failed_snapshot(tmp_path / "a.pickle", "/a/train.py", 2100 * MiB, settings)
        return report(path)["devices"][0]["last_oom"]["message"]

    assert "2.05 GiB was free" in message("")
    assert ("limit" in message(""), "fraction" in message("")) == (False, False)
    assert "own limit" in message("per_process_memory_fraction:0.7")


def test_expandable_segments_are_not_advised_on_windows(tmp_path):
    def advice(file):
        path = failed_snapshot(tmp_path / "a.pickle", file, 100 * MiB)
        tuned = json.loads(cli("tune", path, "--json").stdout)
        return [it["setting"] for it in tuned["candidates"] + report(path)["devices"][0]["advice"]]

    assert "expandable_segments:True" in advice("/home/me/train.py")
    assert "expandable_segments:True" not in advice("C:\\Users\\me\\train.py")


def test_the_advice_goes_into_the_variable_that_is_in_force(job):
    job.write("spike(100, 'cuda')").dry_run(env={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:99"})
    assert (
        json.loads(cli("tune", job.out, "--json").stdout)["variable"] == "PYTORCH_CUDA_ALLOC_CONF"
    )


IN_A_PRIVATE_POOL = """
    kept = spike(3, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_the_graph = spike(5, "cuda")
    update(), spike(7, "cuda")
"""


def test_pools_are_read_the_same_whatever_the_version_string_says(job):
    def record(version):
        claim = f"torch.__version__ = torch.torch_version.TorchVersion({version!r})\n"
        job.write(IN_A_PRIVATE_POOL, prelude=PRELUDE + claim)
        assert warnings(job.dry_run()) == []
        exported = job.folder / f"{version}.pickle"
        assert cli("export", job.out, "--format=pickle", "-o", exported).returncode == 0
        segments = pickle.loads(exported.read_bytes())["segments"]
        return sorted((it["total_size"], it["segment_pool_id"]) for it in segments)

    assert record("2.7.0") == record("2.8.0a0+5228986c39")


def test_the_proof_finds_pools_that_are_misread(job):
    (warning,) = warnings(job.write(IN_A_PRIVATE_POOL).dry_run(env={"MEMGAUGE_FAULT": "pools"}))
    assert "disagrees with PyTorch's" in warning


def test_a_gpu_that_shares_the_hosts_memory_has_the_hosts_headroom(job):
    job.write(
        """
        import os
        os.environ["MEMGAUGE_SIMGPU"] += ";integrated=1"
        import memgauge, torch
        kept = torch.ones(1, device="cuda")
        with memgauge.Session("memgauge-out") as session:
            session.step()
        print(open("/proc/meminfo").read().split("MemAvailable:")[1].split()[0])
        """,
        prelude="",
    )
    available = int(job.dry_run("--capacity=4000GiB").stdout.split()[0]) * 1024
    assert abs(inspect(job.out)["stats"]["cuda:0/limit"][0] - available) < available / 4
