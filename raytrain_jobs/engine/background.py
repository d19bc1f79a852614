"""Work on a daemon thread. An executor will not do: Python waits for its threads at exit, and a Ctrl-C must not."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def fulfil() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fulfil, daemon=True).start()
    return future


class Background:
    def __init__(self, work: Callable[[], None], then: Callable[[], None]) -> None:
        """`then` is called by `finish`, on the caller's thread, and only if the work has succeeded."""
        self._future, self._then = in_background(work), then

    @property
    def has_ended(self) -> bool:
        return self._future.done()

    def finish(self) -> None:
        """Waits for the work, and raises what it has raised."""
        self._future.result()
        self._then()
