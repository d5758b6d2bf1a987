"""The viewer in real Chromium: single blocks, layers, comparisons, and jobs that are running."""

import html
import re
import signal

import memgauge
import pytest
import torch
from playwright.sync_api import expect
from snapshots import save, training
from support import MiB, cli, eventually, report
from training import spike
from viewing import serving

expect.set_options(timeout=30_000)


def click_bar(page, server, label, **query):
    """Clicks the bar of a single allocation, by trying each row under the plot."""
    window = server.ask("window", columns=100, device="cuda:0", **query)
    block = next(it for it in window["allocations"] if label(it))
    page.goto(f"{server.url}#from={query['from']}&to={query['to']}")
    page.wait_for_selector(f"#timeline[data-from='{query['from']}']")
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline").bounding_box()
    middle = (max(block["from"], window["from"]) + min(block["to"], window["to"])) / 2
    x = 60 + (middle - window["from"]) / (window["to"] - window["from"]) * (box["width"] - 60)
    for y in range(350, int(box["height"]), 10):
        page.mouse.click(box["x"] + x, box["y"] + y)
        page.wait_for_timeout(150)
        if re.search(f"block={block['id']}(&|$)", page.url):
            return block
    pytest.fail("no row has that bar")


def test_a_click_on_a_bar_shows_that_block(runs, page):
    with serving(runs / "healthy") as server:
        peak = server.ask("outline", device="cuda:0")["peak"]
        is_logits = lambda it: it["bytes"] == 4 * 1280 * 32_000 * 4  # noqa: E731
        block = click_bar(page, server, is_logits, **{"from": peak - 12, "to": peak + 6})
        card = page.locator("#block")
        expect(card).to_contain_text(f"{block['bytes']:,} bytes")
        expect(card).to_contain_text("float32 [5120, 32000]")
        expect(card).to_contain_text(
            re.compile(r"Freed(before the allocation )?at job.py:\d+.*Lifetime\d+ events")
        )
        expect(card.locator("ol.own li").first).to_contain_text(f"job.py:{block['site']['line']}")
        line = (runs / "job.py").read_text().splitlines()[block["site"]["line"] - 1]
        expect(card.locator(".source .own")).to_contain_text(line.strip())
        expect(card.locator(".source div")).to_have_count(7)
        page.reload()
        card.get_by_text("Close").click()
        expect(card).to_be_hidden()


def test_a_real_snapshots_block_has_its_own_stack_and_a_rows_stacks_differ(corpus, page):
    with serving(corpus / "lm-steady-state.pickle") as server:
        is_it = lambda it: (it["bytes"], (it["site"] or {}).get("line")) == (4 * MiB, 39)  # noqa: E731
        click_bar(page, server, is_it, **{"from": 1868, "to": 1880})
        own = page.locator("#block ol.own li")
        expect(own).to_contain_text(["model.py:39", "model.py:494", "model.py:382"])
        expect(page.locator("#block details:has-text('C++ frames')")).not_to_have_attribute(
            "open", ""
        )
        page.click("#panel .row >> text='model.py:39'")
        labels = page.locator(".stacks td > details > summary .code")
        expect(labels.nth(1)).to_be_visible()
        assert len(set(labels.all_inner_texts())) == labels.count()


@pytest.mark.parametrize(("error", "words"), [(None, "finished"), (ValueError, "exception")])
def test_a_job_is_watched_from_before_its_start_to_its_outcome(tmp_path, page, error, words):
    with serving(tmp_path / "later") as server:
        page.goto(server.url)
        expect(page.locator("#headline")).to_contain_text("Waiting for the job")
        try:
            with memgauge.Session(tmp_path / "later") as session:
                spike(3, "cpu"), session.step()
                expect(page.locator("#headline")).to_contain_text("3.00 MiB")
                if error:
                    raise error
        except ValueError:
            pass
        expect(page.locator("#outcome")).to_contain_text(words)
        expect(page.locator("#outcome")).to_be_in_viewport()


def test_the_rank_map_has_the_step_in_which_a_rank_died(job, page, tmp_path):
    source = """
        update(), update()
        kept = spike(128 if os.environ["RANK"] == "1" else 1)
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        update()
    """
    for rank, code in [("0", 0), ("1", -signal.SIGKILL)]:
        job.write(source).run(env={"RANK": rank, "WORLD_SIZE": "2"}, code=code)
    with serving(job.out) as server:
        page.goto(server.url)
        expect(page.locator("#heat-scale")).to_contain_text("128 MiB")
        assert server.ask("heat")["rows"][1]["values"][2] // MiB == 128
    paths = [save(tmp_path / f"rank{rank}.pickle", training(steps=1)) for rank in (0, 1)]
    with serving(*paths) as server:
        peaks = [device["peak_requested_bytes"] for device in report(*paths)["devices"]]
        assert [max(row["values"]) for row in server.ask("heat")["rows"]] == peaks


def test_an_imbalance_is_not_paired_with_another_line(tmp_path, page, monkeypatch):
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "3")
        with memgauge.Session(tmp_path):
            if rank == 1:
                torch.empty(64 << 20, dtype=torch.uint8)
            else:
                torch.empty(2 << 20, dtype=torch.uint8)
    (finding,) = report(tmp_path)["findings"]
    assert re.search(r"64.0 MiB[^.]* test_view_details.py", finding["message"]), finding["message"]
    with serving(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#findings")).to_contain_text("64.0 MiB")


def test_the_page_catches_up_after_a_cut_connection(runs, page):
    with serving(runs / "healthy") as server:
        page.goto(server.url)
        expect(page.locator("#moment-title")).to_contain_text("live at the peak")
        page.route("**/_/*", lambda route: route.abort())
        page.fill("#search", "optimizer_state"), page.locator("#timeline").press("ArrowRight")
        expect(page.locator("#problem")).to_be_visible()
        page.unroute("**/_/*")
        expect(page.locator("#problem")).to_be_hidden()
        expect(page.locator("#moment-title")).to_contain_text("live at event")
        expect(page.locator("#panel .row")).to_contain_text(["optimizer state"])


def test_a_refresh_leaves_stacks_zoom_scroll_and_focus_alone(tmp_path, page):
    page.set_viewport_size({"width": 1200, "height": 500})
    with memgauge.Session(tmp_path) as session, serving(tmp_path) as server:
        kept = [spike(30, "cpu"), torch.empty(5 << 20, dtype=torch.uint8)]

        def refresh():
            steps = int(page.inner_text("#figures div:has-text('Steps') dd"))
            session.step()
            expect(page.locator("#figures")).to_contain_text(f"Steps{steps + 1}")
            page.wait_for_timeout(500)

        session.step()
        page.goto(server.url)
        # The page may open before the recorder has written the step.
        expect(page.locator("#figures")).to_contain_text("Steps1")
        page.locator("#panel .row", has_text="training.py").first.click()
        fold = page.locator(".stack summary", has_text="library frame")
        fold.click(), fold.scroll_into_view_if_needed()
        scrolled = page.evaluate("scrollY")
        refresh()
        expect(page.locator(".stack details[open] li").first).to_be_visible()
        expect(fold).to_be_focused()
        assert page.evaluate("scrollY") == scrolled > 0

        page.click("text=Flame graph"), page.locator(".flame button", has_text="spike").click()
        expect(page.locator("#panel .caption")).to_contain_text("30.0 MiB")
        refresh()
        expect(page.locator(".flame [aria-current]")).to_be_focused()
        page.reload()
        expect(page.locator("#panel .caption")).to_contain_text(f"{kept[0].nbytes / MiB} MiB")


def test_a_small_leak_gets_a_band_and_a_scale_of_its_own(tmp_path, page):
    with memgauge.Session(tmp_path) as session:
        kept = [spike(2560, "cpu")]
        for _ in range(8):
            kept.append(torch.empty(1 << 20, dtype=torch.uint8))
            session.step()
    with serving(tmp_path) as server:
        page.goto(server.url)
        page.click("button.finding:has-text('leak')")
        expect(page.locator("#legend")).to_contain_text(re.compile(r"details.py:\d+8.00 MiB"))
        assert 8 * MiB < int(page.get_attribute("#timeline", "data-ceiling")) < 9 * MiB
        page.fill("#search", "")
        expect(page.locator("#peak")).to_contain_text(re.compile(r"2\.\d\d GiB"))


def test_unrelated_runs_are_named_by_folder_and_script_and_stand_side_by_side(runs, page):
    with serving(runs / "healthy", runs / "leak") as server:
        page.goto(server.url)
        names = [row["name"] for row in server.ask("heat")["rows"]]
        assert [re.sub("/.* ", " ", it) for it in names] == ["healthy (job.py)", "leak (job.py)"]
        expect(page.locator("#findings .tag").first).to_contain_text(names[1])
        expect(page.locator("#sides figcaption")).to_contain_text(names)
        expect(page.locator("main")).not_to_contain_text(re.compile("[Rr]ank"), use_inner_text=True)
        (change, *_) = memgauge.load(runs / "healthy").diff(memgauge.load(runs / "leak")).changes
        expect(page.locator("#changes tbody tr").first).to_contain_text(
            f"job.py:{change.site.line}"
        )


def test_back_keeps_the_theme_and_the_other_axis_keeps_the_zoom(runs, page):
    def edge(name):
        return float(page.get_attribute("#timeline", f"data-{name}"))

    with serving(runs / "healthy") as server:
        page.goto(server.url + "#theme=light&from=600&to=900")
        page.wait_for_selector("#timeline[data-from='600']")
        page.click("#axis >> text=Time")
        page.wait_for_selector("#timeline:not([data-from='600'])")
        assert edge("from") > 0
        page.click("#axis >> text=Events")
        assert eventually(lambda: abs(edge("from") - 600) < 20)
        assert edge("to") == pytest.approx(900, abs=20)
        page.click("#whole"), page.click("#theme"), page.go_back()
        assert eventually(lambda: edge("from") > 0)
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")


def test_the_html_export_adds_up_and_cuts_no_line_number(page, job):
    mibs = [*range(1, 30), 200]
    job.write("\n".join(f"t{mib} = torch.empty({mib} << 18)" for mib in mibs)).run()
    path = job.folder / "a.html"
    assert cli("export", job.out, "--format=html", "-o", path).returncode == 0
    page.goto(path.as_uri())
    expect(page.locator("table tr").last).to_contain_text(re.compile(r"\d+ other sites"))
    sizes = page.locator("table").last.locator("td:first-child").all_inner_texts()
    assert sum(float(size.removesuffix(" MiB")) for size in sizes) == sum(mibs)
    cut = page.evaluate("""[...document.querySelectorAll("svg svg text")]
        .filter((it) => it.getBBox().width + 5 > it.parentNode.width.baseVal.value)
        .map((it) => it.textContent)""")
    assert [label for label in cut if re.search(r":\d", label)] == []
    assert page.locator("svg svg text", has_text=re.compile(r"job.py:\d")).count() > 0


def test_the_tree_of_layers_has_the_figures_of_peak(runs, page):
    holders = memgauge.load(runs / "healthy").peak(by="layer").devices[0].holders
    first = sum(it.bytes for it in holders if it.name.startswith("1.") or it.name == "1")
    with serving(runs / "healthy") as server:
        peak = server.ask("outline", device="cuda:0")["peak"]
        model, *_ = server.ask("layers", device="cuda:0", at=peak)
        assert {it["name"]: it["bytes"] for it in model["children"]}["1"] == first
        page.goto(server.url + "#tab=layers")
        page.locator(".tree summary", has_text=re.compile("^1Block")).click()
        expect(page.locator(".tree .leaf", has_text="qkvLinear")).to_be_visible()


@pytest.mark.parametrize(
    ("sizes", "kinds"), [([0, 0, 512, 0, 0, 0], []), ([128] * 8, ["outside_growth"])]
)
def test_memory_outside_the_allocator_is_drawn_and_its_growth_is_a_finding(job, page, sizes, kinds):
    source = f"""
        import ctypes
        kept = spike(8, "cuda")
        for mib in {sizes}:
            if mib:
                assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), mib << 20) == 0
            # The device is read once a second.
            time.sleep(1.1 * bool(mib))
            spike(1, "cuda")
            update()
    """
    job.write(source).dry_run("--steps=20")
    answer = job.report()
    assert [finding["kind"] for finding in answer["findings"]] == kinds
    assert any("jumped by 512 MiB in step 3" in note for note in answer["notes"]) == (not kinds)
    with serving(job.out) as server:
        page.goto(server.url)
        expect(page.locator("#legend")).to_contain_text("outside the allocator")
        window = server.ask("window", device="cuda:0", columns=400)
        assert max(window["outside"]) - min(window["outside"]) == sum(sizes[1:]) * MiB


def test_a_trace_shows_itself_in_a_notebook(runs, page):
    shown = memgauge.load(runs / "spiky")._repr_html_()
    assert "<img src=x" not in html.unescape(shown)
    page.set_content(shown)
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("Tensors peaked at 3.00 GiB")
