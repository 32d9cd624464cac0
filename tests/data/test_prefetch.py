import threading

import pytest

from framework.data.loaders import prefetch_items


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_items_and_errors_arrive_in_order(depth):
    items = prefetch_items((10 // number for number in (5, 2, 1, 0, 1)), depth)
    assert [next(items) for _ in range(3)] == [2, 5, 10]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_closing_ends_the_thread_and_read_ahead_is_bounded():
    produced, initial_threads = [], set(threading.enumerate())
    items = prefetch_items((produced.append(number) or number for number in range(100)), 2)
    assert next(items) == 0
    items.close()
    assert len(produced) <= 3
    assert set(threading.enumerate()) <= initial_threads
