"""Work that releases the GIL, side by side."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Unlike `ThreadPoolExecutor`, this works after the main script has ended, and where no thread can be started."""
    results: list[Future[_Result]] = [Future() for _ in items]
    pending: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(items)):
        pending.put(index)

    def work() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                index = pending.get_nowait()
                try:
                    results[index].set_result(function(items[index]))
                except Exception as error:
                    results[index].set_exception(error)

    with contextlib.suppress(RuntimeError):  # the caller does what no other thread takes
        for _ in items[1:]:
            threading.Thread(target=work).start()
    work()
    return [result.result() for result in results]
