"""Times the work on events in CPU time, so that a busy machine does not make a rule or a node look slow."""

import time

RESOLUTION = 0.001


class CpuClock:
    """This thread's CPU time, at most RESOLUTION old. Reading it is a system call, and each event asks four times."""

    def __init__(self) -> None:
        self._seconds = self._good_until = 0.0

    def read(self) -> float:
        if (now := time.monotonic()) >= self._good_until:
            self._seconds, self._good_until = time.thread_time(), now + RESOLUTION
        return self._seconds
