import os
import signal
import threading
import time
import traceback

import pytest
import tensorflow as tf

from mirrorflow.errors import ReplicaMismatchError
from tests.support import local, mirrored, per_replica, rank, replica


class CustomError(Exception):
    pass


@pytest.fixture
def trio():
    strategy = mirrored(3)
    yield strategy
    assert local(strategy, strategy.run(lambda: replica().all_reduce("SUM", 1))) == [3, 3, 3]


@pytest.mark.parametrize("culprit", [0, 2])
def test_exception_keeps_type_traceback_and_replica(trio, mode, culprit):
    def failing_step():
        replica().all_reduce("SUM", 1.0)
        if rank() == culprit:
            raise CustomError("broken")
        replica().all_reduce("SUM", 1.0)

    with pytest.raises(CustomError, match="broken") as caught:
        mode(lambda: trio.run(failing_step))
    report = "".join(traceback.format_exception(caught.value))
    assert f"replica {culprit} of 3" in report
    assert "failing_step" in report


def test_exception_in_merge_function(trio):
    with pytest.raises(ZeroDivisionError):
        trio.run(lambda: replica().merge_call(lambda _: 1 / 0))


def test_replica_that_catches_everything_is_still_ended(trio):
    def step():
        if rank() == 1:
            raise CustomError
        for _ in range(3):
            try:
                replica().all_reduce("SUM", 1.0)
            except BaseException:
                continue

    with pytest.raises(CustomError):
        trio.run(step)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda: {"a": 1} if rank() else {"b": 1}, r"same structure.*'b'.*replica 0.*'a'"),
        (lambda: (1, 2) if rank() else (1,), "same structure"),
        (lambda: rank() == 1 or replica().all_reduce("SUM", 1), "replica 1 returned after 0"),
        (lambda: replica().all_reduce("SUM" if rank() else "MEAN", 1.0), "same merge point"),
        (lambda: replica().all_reduce("SUM", tf.ones([2, 3] if rank() else [3, 2])), r"\(3, 2\)"),
        (lambda: replica().merge_call(print, [1] * rank()), "pass to `merge_call`"),
        (lambda: rank() and tf.Variable(1.0, name="extra"), "created 'extra'"),
    ],
)
def test_replicas_that_disagree(trio, step, message):
    with pytest.raises(ReplicaMismatchError, match=message):
        trio.run(step)


def test_mismatch_keeps_its_type_through_tf_function(trio):
    def step():
        return [1.0] * rank()

    with pytest.raises(ReplicaMismatchError, match="same structure"):
        tf.function(lambda: trio.run(step))()


def test_merge_call_in_a_nested_graph(trio):
    nested = tf.function(lambda: replica().merge_call(print))
    with pytest.raises(RuntimeError, match="top level of the replica function"):
        trio.run(lambda: nested())


@pytest.mark.parametrize("where", ["replica", "merge"])
def test_ctrl_c(trio, where):
    finished = []

    def interrupt(*_):
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for _ in range(6000):
            time.sleep(0.01)
        finished.append(True)

    def step():
        replica().merge_call(interrupt if where == "merge" else id)
        if rank() == 1:
            interrupt()
        replica().merge_call(id)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(step)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not finished


class TwoArgumentError(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")


@pytest.mark.parametrize("given_traced", [False, True])
@pytest.mark.parametrize("error", [lambda: KeyError("a"), lambda: TwoArgumentError(7, "broken")])
def test_autograph_keeps_any_exception_type(trio, mode, error, given_traced):
    def failing_step():
        if rank() == 1:
            raise error()

    step = tf.function(failing_step) if given_traced else failing_step
    with pytest.raises(type(error())) as caught:
        mode(lambda: trio.run(step))
    report = "".join(traceback.format_exception(caught.value))
    assert "replica 1 of 3" in report
    assert "raise error()" in report


def test_values_of_another_strategy(trio, pair):
    foreign = per_replica(pair, 1.0, 2.0)
    with trio.scope():
        variable = tf.Variable(0.0)
    for call in (
        lambda: trio.run(id, (foreign,)),
        lambda: trio.run(lambda: replica().merge_call(lambda _: foreign)),
        lambda: trio.experimental_local_results([foreign]),
        lambda: trio.extended.update(variable, lambda v, x: v.assign(x), (foreign,)),
        lambda: trio.extended.update_non_slot(variable, id, (foreign,)),
    ):
        with pytest.raises(ValueError, match=r"3 replicas, received .* of 2"):
            call()


def test_axis_that_is_no_integer(trio):
    value = per_replica(trio, [1.0], [2.0], [3.0])
    for call in (
        lambda: trio.gather(value, None),
        lambda: trio.reduce("SUM", value, 0.0),
        lambda: trio.run(lambda x: replica().all_gather(x, "0"), (value,)),
    ):
        with pytest.raises(TypeError, match="Expected an integer as `axis`"):
            call()


def test_ctrl_c_beside_a_nested_collective_leaves_no_message(pair):
    nested = tf.function(lambda x: replica().all_reduce("SUM", x))
    pair.run(lambda: nested(tf.constant(0.0)))

    def step():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
        nested(tf.constant(100.0))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pair.run(step)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert local(pair, pair.run(lambda: nested(tf.constant(1.0)))) == [2, 2]
