"""Python's garbage collector: its one owner, its schedule, and the cycles that it frees."""
