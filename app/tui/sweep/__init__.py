"""The sweep on screen, and what `/sweep` is asked with."""
