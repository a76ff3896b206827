"""How often to redraw a running reply, given what redrawing costs."""

import time

EAGER_S = 0.015
SHORTEST_S = 1 / 30
LONGEST_S = 0.25
CORE_SHARE = 0.04
"""The engine's threads wait for each other, so the time that drawing takes from one core is lost on all."""


class Pacer:
    def __init__(self) -> None:
        self._cpu = time.thread_time()
        self._cost = 0.0

    def pause(self, *, eager: bool) -> float:
        """Call once a frame, on the screen's thread. `eager` polls fast, for the first token."""
        before, self._cpu = self._cpu, time.thread_time()
        # One costly frame, such as the first that needs a lexer, must not slow the many after it.
        self._cost += 0.25 * (min(self._cpu - before, LONGEST_S * CORE_SHARE * 2) - self._cost)
        return EAGER_S if eager else min(max(self._cost / CORE_SHARE, SHORTEST_S), LONGEST_S)
