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
        self._has_paused = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionPlan, (self._out, self._options)

    def start(self, trainers_folder: str) -> None:
        self.close(None)
        # A trainer may write to a bucket, and a capture needs a file system.
        local = "://" not in trainers_folder
        usual = os.path.join(trainers_folder, "memgauge") if local else "memgauge-out"
        self.session = Session(self._out or usual, **self._options).start()

    def note_pause(self) -> None:
        """The trainer has saved a checkpoint or validated."""
        self._has_paused = self._options.get("gc") is not None

    def before_step(self) -> None:
        """One deep collection serves for both, and by now the trainer has let go of their data."""
        if self._has_paused and self.session:
            self.session.collect()
        self._has_paused = False

    def validation_step(self) -> None:
        if self.session:
            self.session.validation_step()

    def close(self, error: BaseException | None) -> None:
        session, self.session = self.session, None
        if session:
            session.__exit__(None, error, None)
