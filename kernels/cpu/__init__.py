"""The C kernels. A step is recorded once as a program, which C replays on a thread pool without the GIL."""


def instruction_sets() -> tuple[str, ...]:
    """The sets that this CPU can run, best first; none when the extension was not compiled."""
    try:
        from chatui.kernels.cpu._runtime import instruction_sets as compiled_sets
    except ImportError:
        return ()
    return compiled_sets()
