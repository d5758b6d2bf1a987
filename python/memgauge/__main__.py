"""The `memgauge` command. All of it is in Rust."""

import os
import sys

from memgauge import _native


def main() -> int:
    # The C module behind `signal`, which starts in no time.
    import _signal  # type: ignore[import-not-found]

    # Python's handler only sets a flag, which nothing would look at until the command had ended.
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    return _native.main(sys.argv[1:], sys.executable, os.path.dirname(__file__))


if __name__ == "__main__":
    sys.exit(main())
