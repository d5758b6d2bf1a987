"""Changes the working folder in every way, and prints all that it sees on the way.

Usage: file_operations.py SEED. With `--set-up`, it makes the files that are changed.
"""

import hashlib
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

FOLDERS = ["a", "b", "a/a", "a/b", "b/a"]
NAMES = [*FOLDERS, *(f"{folder}/{name}" for folder in [".", *FOLDERS] for name in "xyz")]


def set_up():
    for folder in [*FOLDERS, "deep/1/2/3/4/5/6/7", "run/checkpoint-1", "home/.cache/mine"]:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "x").write_text(f"real {folder}")
    for name in ("x", "y", "train.log", "odd, name: \\ é"):
        Path(name).write_text(f"real {name}")
    os.symlink("a/x", "z"), os.symlink("checkpoint-1", "run/newest")
    numpy.save("big.npy", numpy.ones(1 << 18)), numpy.save("home/.cache/mine/e.npy", numpy.ones(9))
    with sqlite3.connect("study.db") as database:
        database.execute("create table trials(loss)")


def show_tree():
    for path in sorted(Path().rglob("*")):
        if path.is_symlink():
            print(path, "->", os.readlink(path))
        elif path.is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            print(path, oct(path.stat().st_mode), path.stat().st_size, digest)
        elif "memgauge-out" not in path.parts:
            print(path, "/")


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def what_jobs_do():
    mapped = numpy.load("big.npy", mmap_mode="r+")
    mapped[:100] = 0
    mapped.flush()
    numpy.save("new.npy", numpy.zeros(4)), numpy.zeros(4).tofile("raw.bin")
    numpy.save(os.path.expanduser("~/.cache/mine/e.npy"), numpy.zeros(9))
    with sqlite3.connect("study.db") as database:
        database.execute("insert into trials values(0)")
    append("train.log", " and a false line")
    os.fchmod(os.open("odd, name: \\ é", os.O_RDWR), 0o600)
    os.rename("run/checkpoint-1", "run/old"), shutil.copytree("run/old", "run/checkpoint-2")
    with tempfile.NamedTemporaryFile(dir="run", delete=False) as file:
        file.write(b"2")
    os.replace(file.name, "run/latest")
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("run/checkpoint-2/socket"), server.listen()
        client.connect("run/checkpoint-2/socket"), os.unlink("run/checkpoint-2/socket")
    Path("made_module.py").write_text("VALUE = 5")
    script = """
        rm -r deep run/newest && mv run/old older && mkdir made && cd made && pwd -P | tail -c 5 &&
        printf '#!/bin/sh\\necho ran $PWD | tail -c 5' > tool && chmod +x tool && ./tool &&
        env PATH="../made:$PATH" tool &&
        sed -i s/real/false/ ../older/x && cp -a ../older . && ls .. | grep -v memgauge-out &&
        find .
    """
    listed = subprocess.run(script, shell=True, check=True, capture_output=True, text=True)
    print(sorted(listed.stdout.splitlines()))
    sys.path.insert(0, os.getcwd())
    print(__import__("made_module").VALUE)


def at_random(dice):
    operations = [
        lambda path, _: Path(path).write_text(str(dice.random())),
        lambda path, _: append(path, "more"),
        lambda path, _: Path(path).open("x").close(),
        lambda path, _: Path(path).read_text(),
        lambda path, _: sorted(os.listdir(path)),
        lambda path, _: os.path.relpath(os.path.realpath(path, strict=True)),
        lambda path, _: os.truncate(path, 3),
        lambda path, _: os.chmod(path, 0o750),
        lambda path, _: os.unlink(path),
        lambda path, _: os.mkdir(path),
        lambda path, _: os.rmdir(path),
        lambda path, _: shutil.rmtree(path),
        lambda path, other: os.symlink(os.path.basename(other), path),
        os.rename,
        os.rename,
    ]
    for _ in range(400):
        number, paths = dice.randrange(len(operations)), dice.sample(NAMES, 2)
        try:
            print(number, paths, operations[number](*paths))
        except OSError:
            print(number, paths, "failed")


if sys.argv[1] == "--set-up":
    set_up()
else:
    sys.dont_write_bytecode = True
    what_jobs_do()
    show_tree()
    at_random(random.Random(int(sys.argv[1])))
    show_tree()
