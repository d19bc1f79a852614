import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def in_background(call: Callable[[], Any]) -> Future[Any]:
    """On a daemon thread, which unlike an executor's does not keep the process from ending."""
    future: Future[Any] = Future()

    def fulfil() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fulfil, daemon=True).start()
    return future
