"""What the frameworks' callbacks share."""

from __future__ import annotations

import copy
import os
from typing import Any

from memgauge._session import Session


class SessionPlan:
    """A session's arguments, and the session while a trainer runs. A copy has only the first."""

    def __init__(self, out: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        # A bad argument must fail now, and not once the model has been loaded.
        Session("." if out is None else out, **options)
        self._out, self._options = out, copy.copy(options)
        self.session: Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionPlan, (self._out, self._options)

    def start(self, trainers_folder: str) -> None:
        self.close(None)
        # A trainer may write to a bucket, and a capture needs a file system.
        local = "://" not in trainers_folder
        usual = os.path.join(trainers_folder, "memgauge") if local else "memgauge-out"
        self.session = Session(self._out or usual, **self._options).start()

    def close(self, error: BaseException | None) -> None:
        session, self.session = self.session, None
        if session:
            session.__exit__(None, error, None)
