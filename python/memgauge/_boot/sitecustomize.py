"""`memgauge run` puts this folder on PYTHONPATH, so that each Python of the job runs this first.

It arranges to hear of `import torch`, and then takes itself out of the picture. The job may start
other and older Pythons, so this imports nothing and keeps to the syntax of Python 3.6.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _begin() -> None:
    try:
        if "memgauge" not in sys.modules:
            _import_memgauge()
        from memgauge import _launch
    except Exception as error:
        message = f"memgauge: warning: {sys.executable} is not recorded: {error!r}\n"
        os.write(2, message.encode(errors="replace"))
    else:
        _launch.begin()


def _import_memgauge() -> None:
    """The one that started the job, which this Python need not have installed."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("memgauge", [os.path.dirname(os.path.dirname(_HERE))])
    if spec is None or spec.loader is None:
        raise ImportError("memgauge is no longer installed")
    module = sys.modules["memgauge"] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules["memgauge"]
        raise


class _TorchWatch:
    """Lets the usual finders find torch, and follows up when its loader has run it."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, found), None)
        # Libraries look torch up without importing it, so the watch stays until it has run.
        if spec is not None and spec.loader is not None:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_begin(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == "torch" and self in sys.meta_path:
                    del loader.exec_module
                    sys.meta_path.remove(self)
                    _begin()

            loader.exec_module = execute_and_begin  # type: ignore[method-assign]
        return spec


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
sys.path_importer_cache.pop(_HERE, None)
if "torch" in sys.modules:
    _begin()
else:
    sys.meta_path.insert(0, _TorchWatch())

# Run the `sitecustomize` that we were hiding. If there is none, `site` swallows the ImportError.
_this = sys.modules.pop(__name__)
__import__(__name__)
