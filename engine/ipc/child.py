"""The entry point of every child process. `process.py` is the other side."""

import faulthandler
import importlib
import logging
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import uvloop
import zmq
from setproctitle import setproctitle

from ..errors import StartupError
from ..logs import configure_logging
from ..sizing.host import limit_library_threads
from .heap import gc_paused
from .process import (
    LOST_STATUS,
    SERVER_KEY_VARIABLE,
    STARTUP_ERROR_STATUS,
    ProcessFailed,
    ProcessLost,
)
from .transport import HELLO, ChannelClosed, open_socket

STATUS_FD = 0  # standard input is the status socket


def main(module: str, name: str, address: str, log_level: str) -> NoReturn:
    setproctitle(f"vergence: {name}")
    faulthandler.enable()
    limit_library_threads()
    configure_logging(int(log_level))
    threading.Thread(target=_exit_with_parent, args=[address], daemon=True).start()
    socket = open_socket()
    if key := os.environ.pop(SERVER_KEY_VARIABLE, None):
        socket.curve_serverkey = key.encode()
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.reconnect_ivl = -1  # a new connection would hide the messages lost with the old
    socket.connect(address)
    socket.send(HELLO)  # tells the parent that we have connected
    try:
        with gc_paused():
            run = importlib.import_module(module).main
        uvloop.run(run(socket))
    except ChannelClosed:
        _exit(1, f"{name} could not reach its parent")
    except StartupError as error:
        _exit(STARTUP_ERROR_STATUS, str(error))
    except ProcessFailed as error:
        _exit(LOST_STATUS if isinstance(error, ProcessLost) else 1, str(error))
    except Exception as error:
        logging.getLogger("vergence").exception("%s failed", name)
        _exit(1, f"{name} raised {type(error).__name__}: {error}")
    os._exit(0)


def _exit_with_parent(address: str) -> NoReturn:
    with suppress(OSError):
        os.read(STATUS_FD, 1)  # the parent never writes, so this returns when it dies
    if address.startswith("ipc://"):  # the parent may have died before it could remove the folder
        shutil.rmtree(Path(address.removeprefix("ipc://")).parent, ignore_errors=True)
    os._exit(0)


def _exit(status: int, message: str) -> NoReturn:
    with suppress(OSError):
        os.write(STATUS_FD, bytes([status]) + message.encode(errors="replace"))
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
