"""Reads the manual's blocks of code, and compares the output that it shows with the real one."""

import re

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = rf"^```{re.escape(language)}\n(.*?)^```"
    return [it for page in pages for it in re.findall(pattern, page.read_text(), re.S | re.M)]


def saved_as(name):
    """The one block that the reader is told to save under that name."""
    pattern = rf'^```\w+ title="{re.escape(name)}"\n(.*?)^```'
    (found,) = (it for page in PAGES for it in re.findall(pattern, page.read_text(), re.S | re.M))
    return found


def transcripts(pages=PAGES):
    """Each command of the `console` blocks, with the output that is shown for it."""
    parts = (
        part for block in blocks("console", pages) for part in re.split(r"(?m)^\$ ", block)[1:]
    )
    return [tuple(part.split("\n", 1)) for part in parts]


def assert_shows(shown, output):
    """`...` stands for any text. Lines may be broken and indented differently."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    assert re.fullmatch(pattern, " ".join(output.split())), f"{shown}\nis not in\n{output}"
