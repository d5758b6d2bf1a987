"""The viewer in real Chromium."""

import re
import shutil

import memgauge
import pytest
from playwright.sync_api import expect
from snapshots import in_a_library, save, training
from support import report
from training import spike
from viewing import HOSTILE, serving, size

expect.set_options(timeout=30_000)


def lead(path):
    return max(
        report(path)["devices"],
        key=lambda it: (it["device_type"] != "cpu", it["peak_requested_bytes"]),
    )


def shown_range(page):
    return [float(page.get_attribute("#timeline", f"data-{it}")) for it in ("from", "to")]


def until_range(page, condition):
    page.wait_for_function(
        "() => { const {from, to} = document.getElementById('timeline').dataset;"
        f" const length = to - from; return {condition} }}"
    )


def under_the_peak(page):
    expect(page.locator("#peak")).to_be_visible()
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#peak").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] + 30


def expect_holders(page, holders):
    rows = page.locator("#panel .row")
    for row, holder in enumerate(holders[:5]):
        cells, site = rows.nth(row).locator("td"), holder["site"]
        expect(cells.nth(0)).to_have_attribute("title", f"{holder['bytes']:,} bytes")
        expect(cells.nth(0)).to_have_text(size(holder["bytes"]))
        expect(cells.nth(3)).to_have_text(holder["kind"].replace("_", " "))
        if site:
            expect(cells.nth(4)).to_have_text(
                re.split(r"[\\/]", site["file"])[-1] + f":{site['line']}"
            )


@pytest.mark.parametrize("source", ["healthy", "snapshot.pickle", "lm-late-start.pickle"])
def test_zoom_click_the_peak_and_read_the_reports_figures(request, runs, page, source):
    path = (request.getfixturevalue("corpus") if source.startswith("lm") else runs) / source
    device = lead(path)
    peak = size(device["peak_requested_bytes"])
    with serving(path) as server:
        page.goto(server.url + "#at=3")
        expect(page.locator("#headline")).to_contain_text(f"Tensors peaked at {peak}")
        expect(page.locator("#figures")).to_contain_text(size(device["peak_reserved_bytes"]))
        expect(page.locator("#moment-title")).to_contain_text("live at event 3")
        x, y = under_the_peak(page)
        assert shown_range(page) == [0, device["events"] + 1]
        page.mouse.move(x - 70, y), page.mouse.down(), page.mouse.move(x + 70, y), page.mouse.up()
        until_range(page, f"length < {device['events'] / 5}")

        # The label may have been pushed off an edge, and the keys zoom about the moment.
        page.click("#peak"), page.keyboard.press("+"), page.keyboard.press("ArrowLeft")
        expect(page.locator("#moment-title")).to_contain_text("live at event")
        until_range(page, f"length < {device['events'] / 10}")
        if source != "snapshot.pickle":
            page.mouse.click(*under_the_peak(page))
        else:
            page.keyboard.press("p")
        expect(page.locator("#moment-title")).to_contain_text(f"{peak} live at the peak")
        expect_holders(page, device["holders"])
        for kind in device["kinds"]:
            label = kind["name"].replace("_", " ")
            expect(page.locator("#legend")).to_contain_text(label + size(kind["bytes"]))


def test_a_spike_of_one_event_shows_and_can_be_clicked_from_afar(runs, page):
    with serving(runs / "spiky") as server:
        page.goto(server.url + "#at=5&theme=light")
        x, y = under_the_peak(page)
        assert shown_range(page)[1] > 18_000
        tallest = page.evaluate("""() => {
            const canvas = document.getElementById("timeline");
            const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, 300);
            const isColoured = (at) => data[at + 3] > 200 && data[at] - data[at + 2] > 60;
            for (let at = 4 * width * 20; at < data.length; at += 4)
                if (isColoured(at)) return at / 4 / width;
        }""")
        assert tallest < 60
        page.mouse.click(x + 1, y)
        expect(page.locator("#moment-title")).to_contain_text("3.00 GiB live at the peak")


def test_it_zooms_down_to_single_allocations_and_names_stay_text(runs, page):
    with serving(runs / "spiky") as server:
        page.goto(server.url)
        expect(page.locator("#panel .row").first).to_contain_text(HOSTILE)
        page.click("#panel .row")
        expect(page.locator("#panel .stack li").first).to_contain_text(HOSTILE)
        for _ in range(12):
            page.keyboard.press("+")
        until_range(page, "length < 8.1")
        x, _ = under_the_peak(page)
        box = page.locator("#timeline").bounding_box()
        page.mouse.move(x + 5, box["y"] + 356)
        expect(page.locator("#tip")).to_contain_text("3.00 GiB")
        expect(page.locator("#tip")).to_contain_text(HOSTILE)
        page.click("text=By site"), page.click("text=Flame graph")
        page.locator(".flame button", has_text=HOSTILE).hover()
        expect(page.locator("#tip")).to_contain_text("100.0%")
        expect(page.locator("#tip")).to_contain_text(HOSTILE)
        assert page.locator("img").count() == 1


def test_a_failure_opens_on_its_state_and_leads_to_what_pins_the_free_space(runs, page):
    oom = lead(runs / "failure")["last_oom"]
    with serving(runs / "failure") as server:
        page.goto(server.url)
        expect(page.locator("#headline")).to_contain_text("Out of memory")
        title = f"{size(oom['requested_bytes'])} live at the failure"
        expect(page.locator("#moment-title")).to_contain_text(title)
        expect_holders(page, oom["holders"])
        page.click("button.finding:has-text('retries')")
        expect(page.locator("#moment-title")).to_contain_text("live at event")
        page.click("button.finding.fatal")
        expect(page.locator("#moment-title")).to_contain_text(title)
        culprit = oom["culprits"][0]
        pin = page.locator(".pins button").first
        expect(pin).to_contain_text(f"{size(culprit['bytes'])}job.py:{culprit['site']['line']}")
        expect(page.locator("#panel .caption")).to_contain_text(size(oom["reserved_bytes"]))
        pin.click()
        expect(page.locator("#search")).to_have_value(f"job.py:{culprit['site']['line']}")


def test_a_leak_leads_to_its_blocks_and_the_address_keeps_the_view(runs, page):
    finding = report(runs / "leak")["findings"][0]
    place = f"job.py:{finding['site']['line']}"
    with serving(runs / "leak") as server:
        page.goto(server.url)
        page.locator("button.finding").first.click()
        expect(page.locator("#panel .row")).to_have_count(1)
        expect(page.locator("#panel .row")).to_contain_text(place)
        expect(page.locator("#moment-title")).to_contain_text("step 12")
        page.click("#axis >> text=Time"), page.click("#zoom-in"), page.click("#theme")
        page.wait_for_url(re.compile("from=.*theme=dark"))
        title = page.inner_text("#moment-title")
        page.reload()
        expect(page.locator("#moment-title")).to_have_text(title, use_inner_text=True)
        expect(page.locator("#search")).to_have_value(place)
        expect(page.locator("#axis [aria-pressed=true]")).to_have_text("Time")
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
        until_range(page, "from > 0")

        page.fill("#search", "OPTIMIZER_state adam.py")
        expect(page.locator("#panel .row")).to_contain_text(["optimizer state"])
        page.fill("#search", place[:-1])
        expect(page.locator("#panel .caption")).to_contain_text("0 B of")
        page.go_back()
        expect(page.locator("#moment-title")).to_contain_text("live at the peak")


def test_the_odd_rank_stands_out_and_any_can_be_opened_from_the_keyboard(runs, page):
    devices = [it for it in report(runs / "ranks")["devices"] if it["device_type"] == "cuda"]
    with serving(runs / "ranks") as server:
        heat = server.ask("heat")
        assert [max(it["values"]) for it in heat["rows"]] == [
            it["peak_requested_bytes"] for it in devices
        ]
        assert heat["rows"][42]["values"][4] == heat["scale"][1]
        page.goto(server.url)
        expect(page.locator("#headline")).to_contain_text("rank 42")
        expect(page.locator("#heat-scale")).not_to_be_empty()
        page.locator("#heat").press("ArrowDown")
        page.keyboard.press("ArrowRight")
        peak = size(heat["rows"][43]["values"][1])
        expect(page.locator("#tip")).to_have_text(f"Rank 43, step 2{peak}")
        page.keyboard.press("Enter")
        expect(page.locator("#headline")).to_contain_text("rank 43")
        expect(page.locator("#moment-title")).to_contain_text(
            re.compile(f"{peak} live at .*step 2")
        )


def test_a_running_job_updates_and_a_stopped_server_is_noticed(tmp_path, page):
    with memgauge.Session(tmp_path) as session:
        spike(3, "cpu"), session.step()
        with serving(tmp_path) as server:
            page.goto(server.url)
            expect(page.locator("#live")).to_be_visible()
            kept = spike(4000, "cpu")
            session.step()
            expect(page.locator("#peak")).to_contain_text("GiB")
            expect(page.locator("#panel .row").first).to_contain_text(size(kept.nbytes))
            session.close()
            expect(page.locator("#live")).to_be_hidden()
    expect(page.locator("#problem")).to_contain_text("does not answer")


def test_every_real_snapshot_opens_in_every_view(corpus, page, tmp_path):
    for path in corpus.glob("*.pickle"):
        shutil.copy(path, tmp_path)
    with serving(tmp_path) as server:
        page.goto(server.url + "#stack=site&axis=time&from=nonsense&at=-1")
        for place, device in enumerate(report(tmp_path)["devices"]):
            page.select_option("#device", index=place)
            expect(page.locator("#moment-title")).to_contain_text(
                size(device["peak_requested_bytes"])
            )
            for tab in "Flame graph", "Segments", "Allocations":
                page.click(f"#tab >> text={tab}")
        expect(page.locator("#problem")).to_be_hidden()


def test_a_line_that_holds_most_shows_the_library_lines_inside(tmp_path, page):
    with serving(save(tmp_path / "a.pickle", in_a_library(training()))) as server:
        page.goto(server.url)
        expect(page.locator("#panel .row")).to_contain_text(["train.py:3"])
        expect(page.locator("#panel .inner")).to_contain_text(["net.py:20", "net.py:5", ":21"])
