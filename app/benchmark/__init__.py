"""The app's speed, measured from outside: the real command in a pseudo-terminal, from key to drawn text."""

from chatui.app.benchmark.parts import PARTS, Figure, measure_app

__all__ = ["PARTS", "Figure", "measure_app"]
