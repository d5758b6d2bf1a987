"""Replacements for NeMo's memory and garbage-collection callbacks.

`docs/replacing-other-tools.md` lists the differences.
"""

from memgauge.compat.nemo._collection import GarbageCollectionCallback
from memgauge.compat.nemo._monitor import MemoryMonitor, reduce_value
from memgauge.compat.nemo._profile import MemoryProfileCallback
from memgauge.compat.nemo._recipes import replace_callbacks

__all__ = [
    "GarbageCollectionCallback",
    "MemoryMonitor",
    "MemoryProfileCallback",
    "reduce_value",
    "replace_callbacks",
]

# Configurations and checkpoints refer to a class by its module, so use this public module's name.
for _name in __all__:
    globals()[_name].__module__ = __name__
