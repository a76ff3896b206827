"""`chatui doctor`: what this machine offers, and whether the kernels are right on it."""

import click


@click.command("doctor")
def doctor_command() -> None:
    """Report this machine's devices, and check the kernels on them."""
