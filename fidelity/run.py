"""Dry-runs the jobs of `figures.json`, and compares each with its peak from a real GPU.

Each job runs on its source's torch, in an environment under `.venvs`. With no arguments, all of
them run and the table in `docs/dry-run-accuracy.md` is rewritten. Arguments choose jobs by a
part of their names, and the table then keeps the other rows from the last run.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIGURES = json.loads((ROOT / "fidelity/figures.json").read_text())
RESULTS = ROOT / ".venvs/fidelity"
MANUAL = ROOT / "docs/dry-run-accuracy.md"
UV = Path(sys.executable).with_name("uv")

# The targets for figures whose torch is supported and whose settings are all known.
CLOSE, CLOSE_SHARE, WORST = 2, 0.85, 10


def install(packages):
    """Returns the `bin` folder of an environment that has these packages and the built wheel."""
    folder = RESULTS / hashlib.sha256(packages.encode()).hexdigest()[:12]
    (wheel,) = ROOT.glob("dist/*.whl")
    subprocess.run([UV, "venv", "-q", "--allow-existing", "-p", sys.executable, folder], check=True)
    wanted = [wheel, "numpy", "setuptools", *packages.split()]
    options = ["-q", "-p", folder, "--reinstall-package", "memgauge"]
    subprocess.run([UV, "pip", "install", *options, *wanted], check=True)
    return folder / "bin"


def dry_run(figure, programs):
    """Gives the job's own reading of its counter, the verdict, and what the job printed."""
    with tempfile.TemporaryDirectory() as out:
        # Python may keep its bytecode in the environment, which makes later imports faster.
        options = ["--steps=1000", f"--out={out}", f"--allow-write={programs.parent}"]
        command = ["dry-run", *options, *figure["options"].split(), *figure["job"].split()]
        start = time.monotonic()
        log = _memgauge(programs, *command, stderr=subprocess.STDOUT)
        report = json.loads(_memgauge(programs, "report", "--json", out) or "{}")
    fits = {it["fit"]["fits"] for it in report.get("devices", ()) if it["fit"]}
    return {
        "bytes": max(map(int, re.findall(r"(?m)^measured (\d+)$", log)), default=None),
        "fits": False if False in fits else fits == {True} or None,
        "seconds": round(time.monotonic() - start),
        "log": log,
    }


def _memgauge(programs, *arguments, **options):
    command, folder = [programs / "memgauge", *arguments], ROOT / "fidelity/jobs"
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, **options).stdout


def error(figure, result):
    """In percent. A job that crashed has none."""
    return result["bytes"] and 100 * (result["bytes"] / figure["published_bytes"] - 1)


def result_file(figure):
    return RESULTS / (re.sub(r"\W+", "-", figure["name"]).strip("-").lower() + ".json")


def row(figure, result):
    percent = error(figure, result)
    cells = [
        f"[{figure['name']}]({figure['source']})",
        figure["real_gpu"],
        re.search(r"torch==(\S+)", figure["packages"])[1],
        f"{figure['published_bytes'] / 2**30:.2f} {figure['counter']}",
        "crash" if percent is None else f"{percent:+.2f}%",
        {True: "fits", False: "**does not fit**", None: "none"}[result["fits"]],
        "" if percent is not None and abs(percent) <= CLOSE else figure["cause"] or "Unexplained",
    ]
    return f"| {' | '.join(cells)} |"


def table(results):
    errors = [error(*each) for each in results]
    sizes = [abs(it) for it in errors if it is not None]
    close, near = (sum(it <= limit for it in sizes) for limit in (CLOSE, WORST))
    lines = [
        f"Of {len(errors)} figures, {close} are within {CLOSE}% and {near} within {WORST}%.",
        "",
        "| Job and source | GPU | torch | Published, GiB | Error | Verdict | Cause of an error over 2% |",  # noqa: E501
        "|---|---|---|---|---|---|---|",
    ]
    return "\n".join([*lines, *(row(*each) for each in results)])


def write_manual(results):
    text = MANUAL.read_text()
    for name, is_complete in (("complete", True), ("assumed", False)):
        new = table([it for it in results if it[0]["is_complete"] == is_complete])
        before, _, rest = text.partition(mark := f"<!-- {name} -->")
        text = f"{before}{mark}\n{new}\n{rest[rest.index('<!-- end -->') :]}"
    MANUAL.write_text(text)


def meets_targets(results):
    """Every one of these jobs has run on its GPU, so none may crash or be told that it cannot."""
    if any(result["bytes"] is None or result["fits"] is False for _, result in results):
        return False
    errors = [abs(error(*each)) for each in results if each[0]["is_complete"]]
    close = sum(it <= CLOSE for it in errors)
    return close >= CLOSE_SHARE * len(errors) and max(errors, default=0) <= WORST


def main(words):
    chosen = [it for it in FIGURES if not words or any(word in it["name"] for word in words)]
    if not chosen:
        sys.exit(f"No figure has any of {words} in its name.")
    programs = {it: install(it) for it in dict.fromkeys(figure["packages"] for figure in chosen)}

    def run(figure):
        result = dry_run(figure, programs[figure["packages"]])
        result_file(figure).write_text(json.dumps(result))
        percent = error(figure, result)
        outcome = result["log"][-3000:] if percent is None else f"{percent:+.2f}%"
        print(f"{figure['name']} ({result['seconds']} s): {outcome}", flush=True)

    # A job takes up to 4 GiB of the host's memory.
    with ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        list(pool.map(run, chosen))
    files = ((figure, result_file(figure)) for figure in FIGURES)
    results = [(figure, json.loads(file.read_text())) for figure, file in files if file.exists()]
    if len(results) == len(FIGURES):
        write_manual(results)
    sys.exit(0 if meets_targets(results) else "The dry runs miss their targets.")


if __name__ == "__main__":
    main(sys.argv[1:])
