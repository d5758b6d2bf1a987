"""Downloads only the headers of large safetensors files from the Hugging Face Hub.

A header is deleted when the dry run ends, so a cache never gets a file that is not whole.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import os
import sys
import tempfile
from typing import Any

import torch

from memgauge import _native
from memgauge._adapters import simulated_gpu
from memgauge._dry_run.patch import Wrapper, as_keywords, callers, wrap
from memgauge._dry_run.weights.safetensors_files import LENGTH_BYTES, header_end
from memgauge._paths import Path

# A smaller file may be data whose values matter, and takes only a moment.
_MAX_DOWNLOAD_BYTES = 16 << 20

_DOWNLOADS = "huggingface_hub.file_download"


class _HasOnlyPicklesError(BaseException):
    """Transformers is about to download weights that have no header. It catches any `Exception`."""


# The repositories whose weights Transformers is looking for at this moment.
_loading: list[str] = []


def install_patches() -> None:
    @wrap(f"{_DOWNLOADS}:hf_hub_download")
    def _download(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        given = as_keywords(original, args, kwargs)
        name = "/".join(filter(None, (given.get("subfolder"), given["filename"])))
        is_pickle = given["repo_id"] in _loading and name.endswith(".bin")
        is_model = given.get("repo_type") in (None, "model") and not given.get("dry_run")
        if not is_model or not (is_pickle or name.endswith(".safetensors")):
            return original(*args, **kwargs)
        with contextlib.suppress(OSError, ValueError):
            return original(**{**given, "local_files_only": True, "force_download": False})
        if is_pickle:
            raise _HasOnlyPicklesError
        path = Path(given.get("local_dir") or _headers(given["repo_id"])).expanduser() / name
        # A header must not outlast the dry run, as it would look like a damaged download.
        if given.get("local_dir") and _native.is_really_writable(path.resolve()):
            return original(*args, **kwargs)
        if path.exists() or (
            not given.get("local_files_only") and _fetch_header(given, name, path)
        ):
            return str(path)
        return original(*args, **kwargs)

    @wrap(f"{_DOWNLOADS}:try_to_load_from_cache")
    def _look_up(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        given, found = as_keywords(original, args, kwargs), original(*args, **kwargs)
        path = _headers(given["repo_id"]) / given["filename"]
        return str(path) if found is None and path.is_file() else found

    @wrap("huggingface_hub._snapshot_download:snapshot_download")
    def _download_all(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        folder = original(*args, **kwargs)
        headers = _headers((given := as_keywords(original, args, kwargs))["repo_id"])
        if not isinstance(folder, str) or given.get("local_dir") or not headers.exists():
            return folder
        # The job needs one folder that has both the headers and the files that were downloaded.
        for file in filter(Path.is_file, Path(folder).absolute().rglob("*")):
            link = headers / file.relative_to(Path(folder).absolute())
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(file)
        return str(headers)

    @wrap("transformers.modeling_utils:_get_resolved_checkpoint_files")
    def _find_weights(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        model = str(as_keywords(original, args, kwargs)["pretrained_model_name_or_path"])
        _loading.append(model)
        try:
            files, _ = found = original(*args, **kwargs)
            if not files or any(map(os.path.exists, files)):
                return found
        except _HasOnlyPicklesError:
            pass
        except OSError:
            weights = (
                it for ending in ("bin", "safetensors") for it in Path(model).glob(f"*.{ending}")
            )
            if not Path(model, "config.json").is_file() or any(weights):
                raise
        finally:
            _loading.remove(model)
        simulated_gpu.note(f"The shapes of {model} came from its config, and no weights were read.")
        header = json.dumps({"__metadata__": {"format": "pt"}, **_weights_to_quantize()}).encode()
        _write(path := _headers(model) / "no-weights.safetensors", _with_length(header))
        return [str(path)], None


def _weights_to_quantize() -> dict[str, Any]:
    """Transformers quantizes only the weights that it loads, so those need entries in a header."""
    call = next((it.f_locals for it in callers() if it.f_code.co_name == "from_pretrained"), {})
    if getattr(call.get("hf_quantizer"), "pre_quantized", True):
        return {}
    with torch.device("meta"):
        model = call["cls"](copy.deepcopy(call["config"]))
    entries, end = {}, 0
    for name, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    return entries


def _headers(repository: str) -> Path:
    return Path(
        os.environ["MEMGAUGE_RUN_SCRATCH"], "hub", f"model--{repository.replace('/', '--')}"
    )


def _fetch_header(given: dict[str, Any], name: str, path: Path) -> bool:
    """Returns False if the usual download should go ahead, or fail in its own words."""
    hub, utils = sys.modules[_DOWNLOADS], importlib.import_module("huggingface_hub.utils")
    options = {key: given.get(key) for key in ("revision", "endpoint")}
    url = hub.hf_hub_url(given["repo_id"], name, **options)
    try:
        size = hub.get_hf_file_metadata(url, token=given.get("token")).size
    except Exception:
        return False
    if size is not None and size <= _MAX_DOWNLOAD_BYTES:
        return False
    headers = utils.build_hf_headers(token=given.get("token"))

    def first(count: int) -> bytes:
        session, asked = utils.get_session(), {**headers, "Range": f"bytes=0-{count - 1}"}
        # The Hub's client uses `httpx` from its version 1, and `requests` before that.
        is_httpx = callable(getattr(session, "stream", None))
        request = session.stream if is_httpx else session.request
        extra = {"follow_redirects": True} if is_httpx else {"stream": True}
        with request("GET", url, headers=asked, timeout=60, **extra) as response:
            response.raise_for_status()
            received = b""
            # A mirror may ignore the range, so stop reading once there is enough.
            for part in (response.iter_bytes if is_httpx else response.iter_content)(1 << 16):
                if len(received := received + part) >= count:
                    break
            return received[:count]

    _write(path, first(header_end(first(LENGTH_BYTES))))
    return True


def _with_length(header: bytes) -> bytes:
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def _write(path: Path, contents: bytes) -> None:
    """Another rank may read the file at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    os.replace(file.name, path)
