"""`map_in_threads`, which compiles the modules of a call."""

import threading
from unittest import mock

import pytest

from unified_attn.backends.cuda.threads import map_in_threads


def test_all_items_are_worked_on_at_once_and_come_back_in_order():
    together = threading.Barrier(4, timeout=60)
    assert map_in_threads(lambda x: (together.wait(), -x)[1], [1, 2, 3, 4]) == [-1, -2, -3, -4]


def test_the_caller_does_it_all_where_no_thread_can_start():
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert map_in_threads(abs, [-1, -2, -3]) == [1, 2, 3]


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda x: 1 / x, [1, 0, 2])
