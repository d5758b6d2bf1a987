"""Opens and closes recordings, and feeds them what only Python can tell."""
