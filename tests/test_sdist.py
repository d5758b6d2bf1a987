"""The sdist is whole. `tests/installs` also builds it, which takes minutes."""

import shutil

from support import BIN, ROOT, execute


def test_the_sdist_has_every_source_and_is_a_workspace(tmp_path):
    made = execute([BIN / "maturin", "sdist", "--out", tmp_path], cwd=ROOT)
    assert made.returncode == 0, made.stderr
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "unpacked")
    (folder,) = (tmp_path / "unpacked").iterdir()
    patterns = ["crates/*/Cargo.toml", "crates/*/src/**/*", "viewer/src/**/*", "python/**/*.pyi"]
    sources = [it.relative_to(ROOT) for each in patterns for it in ROOT.glob(each)]
    assert len(sources) > 100
    assert [it for it in sources if not (folder / it).exists()] == []
    read = execute(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=folder)
    assert read.returncode == 0, read.stderr
