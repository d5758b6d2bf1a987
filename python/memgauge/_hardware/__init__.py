"""The jobs that `memgauge doctor --hardware` runs."""
