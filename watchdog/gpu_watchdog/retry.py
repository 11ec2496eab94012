"""Retry with exponential backoff, and logging of the failures."""

import asyncio
import random

from gpu_watchdog.logs import log


class Retry:
    """The wait doubles up to a ceiling, with jitter so that a fleet does not come back all at once."""

    def __init__(self, problem: str = "", first: float = 0.25, longest: float = 30.0) -> None:
        """`problem` is logged once for each run of equal errors."""
        self._problem, self._longest = problem, longest
        self._first = self._delay = first
        self._error: str | None = None

    def delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return delay * random.uniform(0.75, 1.0)

    async def failed(self, error: object = None, pause: float | None = None, **context: object) -> None:
        """Returns when it is time for the next attempt."""
        if self._error != str(error) and self._problem:
            log.warning(self._problem, error=str(error), **context)
        self._error = str(error)
        await asyncio.sleep(self.delay() if pause is None else pause)

    def succeeded(self) -> bool:
        """Returns whether the attempt before had failed."""
        error, self._error, self._delay = self._error, None, self._first
        return error is not None
