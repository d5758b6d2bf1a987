"""A run's folder opens from a zip or a tar as it does from the disk."""

import gzip
import io
import json
import pickle
import shutil
import tarfile
import zipfile

import memgauge
import pytest
import torch
import zstandard
from snapshots import save, training
from support import MiB, cli, report
from viewing import serving

PICKLE = pickle.dumps(training())


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


BOTH = pytest.mark.parametrize("name", ["run.zip", "run.tar.gz"])


@pytest.mark.parametrize("format", ["zip", "gztar", "tar"])
def test_the_latest_captures_give_the_report_of_their_folder(tmp_path, format):
    for size in (9, 5):
        with memgauge.Session(tmp_path / "runs/mem"):
            torch.empty(size * MiB, dtype=torch.uint8)
    (tmp_path / "runs/config.json").write_text("{}")
    torch.save({}, tmp_path / "runs/mem/model.pt")
    archive = shutil.make_archive(tmp_path / "a", format, tmp_path, "runs")
    expected = json.dumps(report(tmp_path / "runs/mem"))
    shutil.rmtree(tmp_path / "runs")
    assert json.dumps(report(archive)).replace(archive, str(tmp_path)) == expected
    assert [str(it) for it in tmp_path.iterdir()] == [archive]


@BOTH
def test_every_command_reads_the_ranks_in_an_archive(tmp_path, name):
    files = {
        "./run/rank_10/dump.pickle.gz": gzip.compress(PICKLE),
        "./run/rank_2/dump.pickle": pickle.dumps(training(activations=70)),
        "./run/._rank0.pickle": b"\0\5",
        "__MACOSX/run/rank0.pickle": b"\0\5",
    }
    archive = pack(tmp_path / name, files)
    found = [(it.rank, it.peak_requested_bytes // MiB) for it in memgauge.load(archive).devices]
    assert found == [(2, 85), (10, 45)]
    for command in ("peak", "leaks", "advise", "tune", "top"):
        assert (result := cli(command, archive)).returncode == 0, result.stderr
    with serving(archive) as server:
        assert max(server.ask("window", file=1, device="cuda:0")["requested"]) == 45 * MiB
    before = archive.read_bytes()
    assert "to be exported" in cli("export", archive, "--format=html", "-o", archive).stderr
    assert archive.read_bytes() == before


@BOTH
def test_one_of_several_runs_must_be_named(tmp_path, name):
    files = {"a/x.pickle": PICKLE, "b/x.pickle": pickle.dumps(training(activations=40))}
    archive = pack(tmp_path / name, files)
    assert f"holds 2 runs; name one, such as {archive}/a" in cli("report", archive).stderr
    difference = cli("diff", "--json", archive / "a", archive / "b/x.pickle").stdout
    assert json.loads(difference)["delta_bytes"] == 10 * MiB
    assert "holds no snapshot or capture under this path" in cli("report", archive / "c").stderr


@BOTH
def test_names_cannot_lead_out_of_an_archive(tmp_path, name):
    save(tmp_path / "x.pickle", training(activations=70))
    archive = pack(tmp_path / name, {"../x.pickle": PICKLE})
    assert [it["path"] for it in report(archive)["files"]] == [f"{archive}/x.pickle"]
    assert report(archive)["devices"][0]["peak_requested_bytes"] == 45 * MiB


@pytest.mark.parametrize("name", ["run.zip", "run.tar.gz", "run.tar"])
def test_an_archive_that_is_cut_off_says_so(tmp_path, name):
    archive = pack(tmp_path / name, {"a.pickle": pickle.dumps(training(2000))})
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    result = cli("report", archive)
    assert (result.returncode, "cut off" in result.stderr) == (2, True), result.stderr


def test_an_archive_that_unpacks_to_too_much_is_refused(tmp_path):
    entry = tarfile.TarInfo("a.pickle")
    entry.size = 4096 * MiB
    packed = zstandard.compress(entry.tobuf()) + zstandard.compress(bytes(16 * MiB)) * 256
    (tmp_path / "run.tar.zst").write_bytes(packed)
    assert "it unpacks to more than" in cli("report", tmp_path / "run.tar.zst").stderr
