"""Ray's processes as forks of one that has imported torch and Ray already.

A run starts eight, and each would spend seconds on those imports. multiprocessing's fork server cannot serve a process
that Ray has launched. This file is run as a script, so it imports only the standard library.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import chdir, suppress
from importlib import import_module

_SOCKET = "socket"  # relative, since a socket's path may have only about 100 bytes
_STANDARD_STREAMS = (0, 1, 2)


def launch(folder: str, *command: str) -> None:
    """What Ray runs in place of Python. It lasts as long as the fork, and without a server becomes Python itself."""
    request = json.dumps([command, dict(os.environ), os.getcwd()]).encode() + b"\n"  # noqa: PTH109
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        with chdir(folder):
            server.connect(_SOCKET)
        socket.send_fds(server, [b"."], _STANDARD_STREAMS)
        server.sendall(request)
        if server.recv(1):
            with suppress(OSError):
                server.recv(1)
            return
    os.execv(sys.executable, [sys.executable, *command])


def serve(folder: str, *modules: str) -> None:
    """Until its standard input is closed, as it is when the driver dies."""
    with socket.socket(socket.AF_UNIX) as listener:
        with chdir(folder):
            listener.bind(_SOCKET)
        listener.listen()
        gc.disable()
        for module in modules:
            import_module(module)
        gc.freeze()  # so that the forks go on sharing this memory
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no fork is waited for
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            launcher = listener.accept()[0]
            if os.fork() == 0:
                break
            launcher.close()
    _run_for(launcher)


def _run_for(launcher: socket.socket) -> None:
    os.setsid()  # Ray may end a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream, given in zip(_STANDARD_STREAMS, socket.recv_fds(launcher, 1, 3)[1], strict=True):
        os.dup2(given, stream)
        os.close(given)
    sys.argv, environment, working_folder = json.loads(launcher.makefile("rb").readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_folder)
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].seed()
    launcher.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    {"launch": launch, "serve": serve}[sys.argv[1]](*sys.argv[2:])
