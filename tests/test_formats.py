"""The exports for other tools, each read back by that tool or its own library."""

import collections
import json
import re

import duckdb
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from playwright.sync_api import expect
from snapshots import save, training
from support import ROOT, cli, report
from viewing import HOSTILE, size

FORMATS = ["perfetto", "speedscope", "parquet", "html"]


def export(source, target, format, *options):
    result = cli("export", source, "--format", format, "-o", target, *options)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return target


def gpus(path):
    return [it for it in report(path)["devices"] if it["device_type"] != "cpu"]


def perfetto_tracks(path):
    """The events of each (process, track). It checks that slices nest and all fields are known."""
    trace, tracks = Trace.FromString(data := path.read_bytes()), {}
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == len(data)
    events, open_since = collections.defaultdict(list), {}
    for packet in trace.packet:
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            continue
        event, track = packet.track_event, tracks[packet.track_event.track_uuid]
        assert track.HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
        if event.type == TrackEvent.TYPE_SLICE_END:
            assert open_since.pop(track.uuid) <= packet.timestamp
            continue
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            assert open_since.setdefault(track.uuid, packet.timestamp) == packet.timestamp
        events[tracks[track.parent_uuid].process.process_name, track.name].append(event)
    assert open_since == {}
    return events


def test_perfetto_has_counters_steps_phases_and_failures(runs, tmp_path):
    (device,), tracks = (
        gpus(runs / "failure"),
        perfetto_tracks(export(runs / "failure", tmp_path / "a", "perfetto")),
    )
    for name in "requested", "reserved":
        assert (
            max(it.counter_value for it in tracks["rank 0", f"cuda:0 {name}"])
            == device[f"peak_{name}_bytes"]
        )
    (state,) = (it["bytes"] for it in device["kinds"] if it["name"] == "optimizer_state")
    assert (
        max(it.counter_value for it in tracks["rank 0", "cuda:0 requested: optimizer state"])
        == state
    )
    assert [it.name for it in tracks["rank 0", "cuda:0 steps"]] == [
        f"step {it + 1}" for it in range(device["steps"])
    ]
    assert {it.name for it in tracks["rank 0", "cuda:0 phases"]} == {
        "forward",
        "backward",
        "optimizer",
    }
    assert [it.name for it in tracks["rank 0", "cuda:0 failures"]] == ["out of memory"]
    assert any("GiB at job.py:" in it.name for it in tracks["rank 0", "cuda:0 largest allocations"])
    healthy = perfetto_tracks(export(runs / "healthy", tmp_path / "a", "perfetto"))
    assert "generation 2" in {it.name for it in healthy["rank 0", "garbage collection"]}


def test_perfetto_has_every_rank_or_the_one_asked_for(runs, tmp_path):
    tracks = perfetto_tracks(export(runs / "ranks", tmp_path / "a", "perfetto"))
    peaks = [
        max(it.counter_value for it in tracks[f"rank {rank}", "cuda:0 requested"])
        for rank in range(64)
    ]
    assert peaks == [it["peak_requested_bytes"] for it in gpus(runs / "ranks")]
    assert {
        it[0]
        for it in perfetto_tracks(export(runs / "ranks", tmp_path / "a", "perfetto", "--rank=5"))
    } == {"rank 5"}


def test_speedscope_itself_opens_its_file(runs, tmp_path, page):
    (device,), path = (
        gpus(runs / "spiky"),
        export(runs / "spiky", tmp_path / "a.json", "speedscope"),
    )
    profile = json.loads(path.read_text())["profiles"][0]
    assert (profile["name"], sum(profile["weights"])) == (
        "cuda:0 at the peak",
        device["peak_requested_bytes"],
    )
    page.goto((ROOT / "viewer/node_modules/speedscope/dist/release/index.html").as_uri())
    page.set_input_files("input[type=file]", path)
    page.get_by_text("Sandwich").click()
    expect(page.locator("tr", has_text=HOSTILE)).to_contain_text("3.00 GB")


def test_duckdb_gets_the_reports_figures_and_runs_the_manuals_query(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ranks", "failure", "snapshot.pickle":
        (tmp_path / "runs" / name).mkdir(parents=True)
        export(runs / name, tmp_path / "runs" / name / "mem.parquet", "parquet")
        columns = "rank, count(*), max(requested_bytes), max(reserved_bytes)"
        rows = f"from 'runs/{name}/mem.parquet' where device = 'cuda:0'"
        query = f"select {columns} {rows} group by all order by all"
        keys = ["rank", "events", "peak_requested_bytes", "peak_reserved_bytes"]
        assert duckdb.sql(query).fetchall() == [
            tuple(it[key] for key in keys) for it in gpus(runs / name)
        ]

    steps = "from 'runs/ranks/mem.steps.parquet' where name = 'peak_requested'"
    steps += " and year(end_time) > 2020"
    assert duckdb.sql(f"select rank, step {steps} order by value desc limit 1").fetchall() == [
        (42, 5)
    ]
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/viewer.md").read_text(), re.S)
    largest = {row[0]: row[1:] for row in duckdb.sql(query).fetchall()[::-1]}
    assert len(largest) == 3
    assert HOSTILE in largest[str(runs / "snapshot.pickle")][2]
    assert largest[str(runs / "snapshot.pickle")][3] == 3 << 30


@pytest.mark.parametrize("name", ["spiky", "failure", "ranks"])
def test_the_page_is_small_whole_and_true(runs, tmp_path, page, name):
    path = export(runs / name, tmp_path / "a.html", "html")
    assert path.stat().st_size < 200_000
    page.goto(path.as_uri())
    device = max(gpus(runs / name), key=lambda it: it["peak_requested_bytes"])
    assert cli("report", runs / name).stdout.count(page.inner_text("h1")) == 1
    holders = (device["last_oom"] or device)["holders"][:12]
    expect(page.locator("td:first-child")).to_have_text([size(it["bytes"]) for it in holders])
    expect(page.locator("[role=img]")).to_have_count(4 if name == "ranks" else 3)
    expect(page.locator("script, img, link")).to_have_count(0)
    assert (HOSTILE in page.locator("[aria-label='Flame graph']").text_content()) == (
        name == "spiky"
    )


@pytest.mark.parametrize("format", FORMATS)
def test_every_real_snapshot_can_be_exported(corpus, tmp_path, format):
    for path in corpus.glob("*.pickle"):
        assert export(path, tmp_path / "a", format).stat().st_size > 50


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_never_takes_the_place_of_its_input_or_leaves_half_a_file(tmp_path, format):
    source = save(tmp_path / "a.steps.parquet", training())
    for target in (
        source,
        tmp_path / "none" / "b",
        *[tmp_path / "a.parquet"] * (format == "parquet"),
    ):
        assert cli("export", source, "--format", format, "-o", target).returncode == 2
    assert list(tmp_path.iterdir()) == [source]
    assert report(source)["devices"]
