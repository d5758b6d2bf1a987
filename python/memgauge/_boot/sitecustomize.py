"""`memgauge run` puts this folder on PYTHONPATH, so that each Python of the job runs this first.

It arranges to hear of `import torch`, and then takes itself out of the picture. The job may start
other and older Pythons, so this imports next to nothing and keeps to the syntax of Python 3.6.
"""

import os
import sys

from _memgauge_watch import after_import  # type: ignore[import-not-found]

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


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
sys.path_importer_cache.pop(_HERE, None)
del sys.modules["_memgauge_watch"]
after_import("torch", _begin)

# Run the `sitecustomize` that we were hiding. If there is none, `site` swallows the ImportError.
_this = sys.modules.pop(__name__)
__import__(__name__)
