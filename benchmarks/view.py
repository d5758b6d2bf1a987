"""How soon the viewer draws a million events, and how fast it pans and zooms ten million.

Times are taken in Chromium. The peer is a bare `pickle.load` of the same snapshot, which any viewer
in Python would need before it could begin.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import read_snapshot
import simulated

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from viewing import chromium, serving

LONG_RUN = 1200

# From the key to the end of the drawing of the new data.
PRESS = """([key, shiftKey]) => new Promise((done) => {
    const [canvas, start] = [document.getElementById("timeline"), performance.now()];
    const watcher = new MutationObserver(() => {
        watcher.disconnect();
        canvas.getContext("2d").getImageData(0, 0, 1, 1);
        done(performance.now() - start);
    });
    watcher.observe(canvas, { attributeFilter: ["data-to"] });
    dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey }));
})"""

# The time at which the first drawing is complete. Playwright's own waits look only twice a second.
FIRST_DRAWING = """window.firstDrawing = new Promise((done) => {
    const watcher = new MutationObserver(([{ target }]) => {
        watcher.disconnect();
        target.getContext("2d").getImageData(0, 0, 1, 1);
        done(Date.now());
    });
    watcher.observe(document, { subtree: true, attributeFilter: ["data-to"] });
})"""


def record(folder):
    import llama_1b
    import memgauge

    step = llama_1b.build()
    with memgauge.Session(folder):
        for _ in range(LONG_RUN):
            step()
    print(0)


def open_page(page, server):
    page.add_init_script(FIRST_DRAWING)
    page.goto(server.url, wait_until="commit")
    return page.evaluate("window.firstDrawing") / 1000


def first_picture(browser, path):
    """The browser is running already, as a user's is."""
    page, start = browser.new_page(viewport={"width": 1440, "height": 900}), time.time()
    with serving(path) as server:
        seconds = open_page(page, server) - start
    page.close()
    return seconds


def moves(browser, path):
    page, dice, times = (
        browser.new_page(viewport={"width": 1440, "height": 900}),
        random.Random(0),
        [],
    )
    with serving(path) as server:
        open_page(page, server)
        events = int(page.get_attribute("#timeline", "data-to")) - 1
        for _ in range(4):
            page.goto(f"{server.url}#at={dice.randrange(events // 3, events // 2)}")
            page.wait_for_timeout(1000)
            for key, shift in [("+", False), ("ArrowRight", True), ("ArrowLeft", True)] * 18:
                times.append(page.evaluate(PRESS, [key, shift]))
    return events, sorted(times)


def main(snapshot, capture):
    with chromium() as browser:
        load = [sys.executable, "-c", read_snapshot.LOAD, snapshot]
        rounds = [
            (first_picture(browser, snapshot), read_snapshot.measure(load)[0]) for _ in range(7)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"The first picture of the snapshot: {ours:.2f} s, {ours / theirs:.2f} of pickle.load"
        )
        seconds = statistics.median(first_picture(browser, capture) for _ in range(5))
        print(f"The first picture of the long capture: {seconds:.2f} s")
        events, times = moves(browser, capture)
        median, most = statistics.median(times), times[len(times) * 95 // 100]
        print(
            f"{len(times)} pans and zooms over {events:,} events: median {median:.0f} ms,", end=" "
        )
        print(f"95% within {most:.0f} ms, longest {times[-1]:.0f} ms")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--record", folder]:
            record(folder)
        case [snapshot, capture]:
            main(snapshot, capture)
        case _:
            with tempfile.TemporaryDirectory() as folder:
                simulated.run(read_snapshot.__file__, "--record", f"{folder}/snapshot.pickle")
                simulated.run(__file__, "--record", f"{folder}/long")
                main(f"{folder}/snapshot.pickle", f"{folder}/long")
