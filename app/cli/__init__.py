"""The `chatui` command."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from chatui.app.cli.startup import tune_process, without_gc


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if sys.platform == "win32":
        sys.exit("chatui does not run on Windows itself. Run it in WSL, which `wsl --install` sets up.")
    tune_process()
    with without_gc():
        from chatui.app.cli.root import exit_status
        from chatui.app.safe_text import safe_output

    with safe_output():
        sys.exit(exit_status(list(sys.argv[1:] if arguments is None else arguments)))
