"""Replacements for other tools, by a change of import."""
