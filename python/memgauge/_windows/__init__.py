"""Keeps the events of some steps in memory, and writes them as PyTorch snapshots."""
