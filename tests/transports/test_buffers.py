import weakref

import numpy as np

from mirrorflow.transports.buffers import Buffers

COUNT = 1 << 16


def test_a_block_is_used_again_only_when_no_view_is_left():
    buffers = Buffers()
    view = buffers.take(COUNT, np.float32)[5:]
    block = weakref.ref(view.base)
    assert buffers.take(COUNT, np.float32).base is not block()
    del view
    again = buffers.take(COUNT, np.int32)
    assert again.base is block()
    assert again.ctypes.data % 64 == 0


def test_sizes_that_do_not_come_back_are_freed():
    buffers = Buffers()
    blocks = [weakref.ref(buffers.take(COUNT + extra, np.float32).base) for extra in range(100)]
    assert sum(block() is not None for block in blocks) <= 64
