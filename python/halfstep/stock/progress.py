"""How far a worker is with loading a job, for its heartbeats."""

import threading
import time


class Progress:
    """Make it on the thread that loads. Any thread may read it."""

    def __init__(self) -> None:
        self.note = ""  # For people.
        self.is_in_library = False  # In a call that cannot report, so its thread's work counts.
        self._ticks = 0
        self._clock = time.pthread_getcpuclockid(threading.get_ident())

    def tick(self) -> None:
        self._ticks += 1

    def say(self, note: str) -> None:
        self.note = note
        self.tick()

    def activity(self) -> int:
        """A number that changes for as long as the work goes on."""
        return self._ticks + (int(100 * time.clock_gettime(self._clock)) * self.is_in_library)
