"""Runs a command that takes over the screen."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from support import environment, eventually


class Terminal:
    """Runs a command in a terminal of 120 by 30, and gives the rows of its latest frame."""

    def __init__(self, *command, width=120):
        self.fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", 30, width, 0, 0))
        self.settings, self.output = termios.tcgetattr(self.fd), ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), child)
        self.process = subprocess.Popen(
            command,
            env=environment(NO_COLOR="1"),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
            **streams,
        )

    def rows(self):
        while select.select([self.fd], [], [], 0.05)[0]:
            self.output += os.read(self.fd, 1 << 16).decode(errors="replace")
        frames = re.findall(r"\x1b\[1;1H(.*?quits\.)", self.output, re.S)
        return re.split(r"\x1b\[\d+;1H", frames[-1].replace("\x1b[2K", "")) if frames else []

    def shows(self, pattern):
        found = eventually(lambda: re.search(pattern, "\n".join(self.rows())))
        assert found, "\n".join(self.rows())
        return found
