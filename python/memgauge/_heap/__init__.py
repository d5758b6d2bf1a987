"""Looks at the job's Python objects: what each tensor is, and what holds it."""
