"""What a reader does about the bad samples that it masks."""

import warnings

from npystream.datasets._naming import path_of
from npystream.engine.reader._job import Job
from npystream.errors import LimitError

Masked = list[tuple[int, BaseException]]
"""A pass's errors in order, each with its step."""


class Masking:
    """Warns once per reader, and ends a pass that has too many errors."""

    def __init__(self, max_errors: int) -> None:
        self._max_errors = max_errors
        self.warned = not max_errors  # with no room, nothing is ever masked

    def review(self, job: Job, masked: Masked) -> None:
        """Add the errors of a pass's next job to ``masked``, before any of it is delivered."""
        room = self._max_errors - len(masked)
        masked += job.masked[:room]
        for step, error in job.masked[room : room + 1]:
            limit = LimitError(
                f"this is bad sample {self._max_errors + 1} of the epoch, past max_errors="
                f"{self._max_errors}; look at reader.errors, then mend the data or raise "
                f"max_errors. The cause: {error}",
                path=path_of(error),
            )
            limit.__cause__ = error
            job.stop_at(step, limit)

    def warn(self, error: BaseException) -> None:
        """Tell the caller, whose loop is on the stack, about the first masked sample."""
        self.warned = True
        warnings.warn(
            "a bad sample is masked, and later ones will be without a warning (see batch.valid "
            f"and reader.errors): {error}",
            RuntimeWarning,
            stacklevel=5,
        )
