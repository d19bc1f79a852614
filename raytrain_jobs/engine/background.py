"""One piece of work beside the loop: the upload of a checkpoint."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class Background:
    """An executor will not do: Python waits for its threads at exit, and a second Ctrl-C must stop at once."""

    def __init__(self, work: Callable[[], None], then: Callable[[], None]) -> None:
        """`then` is called by `finish`, on the caller's thread, and only if the work has succeeded."""
        self._future, self._then = Future[None](), then
        threading.Thread(target=self._run, args=(work,), name="checkpoint upload", daemon=True).start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._future.set_result(None)
        except BaseException as error:
            self._future.set_exception(error)

    @property
    def has_ended(self) -> bool:
        return self._future.done()

    def finish(self) -> None:
        """Waits for the work, and raises what it has raised."""
        self._future.result()
        self._then()
