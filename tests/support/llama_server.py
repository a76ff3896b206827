"""llama.cpp's real server, on loopback."""

import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

from support.programs import require_programs


@contextmanager
def llama_server(file, flags):
    """Its address and its log file, which is complete once it has stopped."""
    require_programs("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 256 -np 1 -t 1 --no-warmup {flags}"
    log = file.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(["llama-server", "-m", file, *flags.split()], stdout=output, stderr=output)
    try:
        while not _is_healthy(port):
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", log
    finally:
        server.terminate()
        try:
            server.wait(10)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _is_healthy(port):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").code
    except OSError:
        return False
