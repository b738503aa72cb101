"""`wait_for_variable_initialization`, and the polling under it."""

import threading
import types

import pytest
import tensorflow as tf

from mirrorflow.v1 import wait_for_variable_initialization, waiting
from tests.v1.support import v1


def test_returns_once_another_thread_has_initialized(strategy, session):
    with strategy.scope():
        weight = tf.Variable(3.0)
        v1.get_local_variable("left_to_this_task", [])
    chief = threading.Timer(0.1, session.run, [v1.global_variables_initializer()])
    session.graph.finalize()
    chief.start()
    wait_for_variable_initialization(session, max_wait_secs=30)
    assert session.run(weight) == 3.0
    chief.join()


def test_deadline_names_only_what_is_missing(pair, session):
    with pair.scope():
        done, half, _ = (tf.Variable(1.0, name=name) for name in ("done", "half", "none"))
    references = [v1.Variable(1.0, name=name, use_resource=False) for name in ("set", "unset")]
    session.run([done.initializer, half.values[0].initializer, references[0].initializer])
    session.graph.finalize()
    with pytest.raises(tf.errors.DeadlineExceededError, match=r"missing: half, none, unset\. "):
        wait_for_variable_initialization(session, max_wait_secs=0.1)
    wait_for_variable_initialization(session, iter([done, references[0]]), max_wait_secs=0)
    wait_for_variable_initialization(session, [], max_wait_secs=None)


def test_a_session_that_does_not_answer_is_bounded_too(graph):
    tf.Variable(1.0, name="weight")
    timeouts = []

    def run(fetches, options):
        timeouts.append(options.timeout_in_ms)
        raise tf.errors.DeadlineExceededError(None, None, "no answer")

    silent = types.SimpleNamespace(graph=graph, run=run)
    with pytest.raises(tf.errors.DeadlineExceededError, match="missing: weight") as raised:
        wait_for_variable_initialization(silent, max_wait_secs=0)
    assert raised.value.__cause__.message == "no answer"
    assert timeouts == [10_000]


def test_pauses_double_up_to_a_limit_and_end_at_the_deadline(session, monkeypatch):
    tf.Variable(1.0)
    pauses = []
    clock = types.SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr(waiting, "time", clock)
    with pytest.raises(tf.errors.DeadlineExceededError):
        wait_for_variable_initialization(session, max_wait_secs=20)
    assert pauses == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 3.65])


def test_a_long_wait_says_what_it_is_for(session, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_REPORT_EVERY_SECS", 0.02)
    tf.Variable(1.0, name="weight")
    with pytest.raises(tf.errors.DeadlineExceededError):
        wait_for_variable_initialization(session, max_wait_secs=0.3)
    assert "for another task to initialize weight." in caplog.text
    assert "mirrorflow-wait" not in [thread.name for thread in threading.enumerate()]


def test_nan_is_not_a_deadline(session):
    with pytest.raises(ValueError, match="received NaN"):
        wait_for_variable_initialization(session, max_wait_secs=float("nan"))


def test_a_long_list_of_names_is_cut():
    assert waiting.listed([f"v{i}" for i in range(53)]).endswith("v48, v49 and 3 more")
