"""Streams that put off all work until something waits for it, so that a missing wait gives a wrong result."""

from collections import Counter

LEGACY = 1


class Streams:
    """A *clock* says how many jobs of each stream come before some point."""

    def __init__(self):
        self._clocks = {LEGACY: Counter()}
        self._blocking = set()
        self._pending = []

    def create(self, stream, blocking):
        self._clocks[stream] = Counter()
        if blocking:
            self._blocking.add(stream)

    def clock(self, stream):
        """The point that a job submitted now would follow."""
        stream = stream or LEGACY
        # The legacy default stream takes turns with every stream that was not created as non-blocking.
        others = self._blocking if stream == LEGACY else [LEGACY] if stream in self._blocking else []
        for other in list(others):
            self.wait(stream, self._clocks[other])
        return self._clocks[stream].copy()

    def wait(self, stream, clock):
        self._clocks[stream or LEGACY] |= clock

    def submit(self, stream, job):
        stream = stream or LEGACY
        number = self.clock(stream)[stream] + 1
        self._clocks[stream][stream] = number
        self._pending.append((stream, number, job))

    def has_reached(self, clock):
        return all(number > clock[stream] for stream, number, _ in self._pending)

    def finish(self, clock=None):
        """Run the jobs before a point, or all of them."""
        for entry in list(self._pending):
            stream, number, job = entry
            if clock is None or number <= clock[stream]:
                self._pending.remove(entry)
                job()
