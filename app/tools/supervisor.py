"""Runs an MCP server, and kills it with all its children once it or chatui has ended, even by SIGKILL.

Usage: supervisor.py CHATUI_PID COMMAND [ARGUMENT...]. It must lead its process group, as the MCP SDK has it do.
"""

import os
import signal
import subprocess
import sys
import time

POLL_S = 0.1


def main(parent: int, command: list[str]) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: None)  # That is for the server, which may need a SIGKILL after it.
    server = subprocess.Popen(command)
    while server.poll() is None and os.getppid() == parent:
        time.sleep(POLL_S)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
