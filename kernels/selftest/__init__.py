"""Seeded, oddly sized uses of every operation. A case runs on any `Ops`, and gives arrays to compare."""
