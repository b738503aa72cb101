"""`SessionManager`. Tests that take `manager` hold for TensorFlow's class too."""

import inspect
import threading
import time
import types

import pytest
import tensorflow as tf

from mirrorflow.v1 import SessionManager, waiting
from tests.support import mirrored, run_script
from tests.v1.support import config, copies, v1


@pytest.fixture(params=[SessionManager, v1.train.SessionManager], ids=["ours", "tensorflow"])
def manager(request, graph):
    return request.param


def saved(directory, *steps):
    """Writes a checkpoint per step, in which `weight` is the step. Returns the last path."""
    with tf.Graph().as_default(), v1.Session() as session:
        weight, saver = tf.Variable(0.0, name="weight"), v1.train.Saver()
        for step in steps:
            session.run(weight.assign(step))
            path = saver.save(session, str(directory / "model"), step, write_meta_graph=False)
    return path


def model():
    """A global variable, a local one that starts from it, and the manager's arguments."""
    with mirrored(2).scope():
        weight = tf.Variable(1.0, name="weight")
        local = v1.get_local_variable("local", initializer=weight * 2)
    arguments = {
        "local_init_op": local.initializer,
        "ready_op": v1.report_uninitialized_variables(),
        "ready_for_local_init_op": v1.report_uninitialized_variables([weight]),
        "recovery_wait_secs": 0.02,
    }
    return weight, local, arguments


@pytest.mark.parametrize(
    "name", ["__init__", "prepare_session", "recover_session", "wait_for_session"]
)
def test_takes_tensorflows_arguments(name):
    def arguments(kind):
        parameters = inspect.signature(getattr(kind, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    assert arguments(SessionManager) == arguments(v1.train.SessionManager)


def test_initializes_in_order(manager, tmp_path):
    weight, local, arguments = model()
    start = v1.placeholder(tf.float32, [])
    increment = weight.assign_add(1.0)
    with manager(**arguments).prepare_session(
        "",
        weight.assign(start),
        v1.train.Saver(),
        str(tmp_path),
        config=config(),
        init_feed_dict={start: 4.0},
        init_fn=lambda session: session.run(increment),
    ) as session:
        assert copies(session, local) == [10.0, 10.0]


def test_local_feeds(manager):
    start = v1.placeholder(tf.float32, [])
    local = tf.Variable(start)
    with manager(local.initializer, local_init_feed_dict={start: 2.0}).prepare_session(
        ""
    ) as session:
        assert session.run(local) == 2.0


@pytest.mark.parametrize("by_directory", [True, False])
def test_restores_instead_of_initializing(manager, tmp_path, by_directory):
    path = saved(tmp_path, 2, 3)
    source = (
        {"checkpoint_dir": str(tmp_path)}
        if by_directory
        else {"checkpoint_filename_with_path": path}
    )
    weight, local, arguments = model()
    table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), 0)
    v1.add_to_collection("saved_model_initializers", table.initializer)
    saver = v1.train.Saver()
    with manager(**arguments).prepare_session(
        "", weight.initializer, saver, config=config(), init_fn=pytest.fail, **source
    ) as session:
        assert copies(session, local) == [6.0, 6.0]
        assert session.run(table.lookup(tf.constant("a"))) == 5
    assert len(saver.last_checkpoints) == (2 if by_directory else 0)


def test_recover_says_whether_the_model_is_restored_and_ready(manager, tmp_path):
    weight, _, arguments = model()
    saver = v1.train.Saver()

    def recovered(**changes):
        recovering = manager(**{**arguments, **changes})
        session, ready = recovering.recover_session("", saver, str(tmp_path), config=config())
        session.close()
        return ready

    assert not recovered()
    saved(tmp_path, 3)
    assert recovered()
    unsaved = v1.report_uninitialized_variables([weight, tf.Variable(0.0)])
    assert not recovered(ready_op=unsaved)
    assert not recovered(ready_for_local_init_op=unsaved)


def test_recover_without_a_checkpoint_still_initializes_locally(manager):
    local = tf.Variable(2.0)
    session, ready = manager(local.initializer).recover_session("")
    with session:
        assert (session.run(local), ready) == (2.0, False)


def test_waits_for_a_checkpoint(manager, tmp_path):
    weight, _, arguments = model()
    waiter, saver = manager(**arguments), v1.train.Saver()

    def recover(patience):
        return waiter.recover_session("", saver, str(tmp_path), None, True, patience, config())

    session, ready = recover(0.05)
    session.close()
    assert not ready
    writer = threading.Timer(0.1, saved, [tmp_path, 3])
    writer.start()
    session, ready = recover(30)
    writer.join()
    with session:
        assert (session.run(weight), ready) == (3.0, True)


@pytest.mark.parametrize("use_resource", [True, False])
def test_ready_op_that_reports_by_failing(manager, use_resource):
    weight = v1.Variable([1], use_resource=use_resource)
    checking = manager(ready_op=tf.identity(weight))
    checking.prepare_session("", weight.initializer).close()
    with pytest.raises(RuntimeError, match="uninitialized"):
        checking.prepare_session("", tf.no_op())


def test_waits_for_the_model_and_then_initializes_locally(manager):
    reports = [["weight"], ["weight"], []]
    missing = tf.numpy_function(lambda: tf.compat.as_bytes("".join(reports.pop(0))), [], tf.string)
    missing = tf.strings.split(tf.reshape(missing, []))
    local = tf.Variable(2.0)
    waiter = manager(local.initializer, None, missing, recovery_wait_secs=0.01)
    with waiter.wait_for_session("", max_wait_secs=30) as session:
        assert (session.run(local), reports) == (2.0, [])


def test_deadline_and_log_name_what_is_missing(graph, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_REPORT_EVERY_SECS", 0.02)
    # Only pauses count, so that a slow first poll cannot use up the wait.
    pauses = []
    clock = types.SimpleNamespace(
        monotonic=lambda: sum(pauses), sleep=lambda secs: (pauses.append(secs), time.sleep(secs))
    )
    monkeypatch.setattr(waiting, "time", clock)
    tf.Variable(1.0, name="weight")
    waiter = SessionManager(ready_op=v1.report_uninitialized_variables())
    with pytest.raises(tf.errors.DeadlineExceededError, match=r"0\.5 s, .*uninitialized: weight"):
        waiter.wait_for_session("", max_wait_secs=0.5)
    assert "model ready: `ready_op` reports as uninitialized: weight" in caplog.text


@pytest.mark.parametrize("check", ["ready_op", "ready_for_local_init_op"])
def test_unready_model_is_named_and_its_session_closed(graph, check):
    tf.Variable(1.0, name="weight")
    sessions = []
    checking = SessionManager(tf.no_op(), **{check: v1.report_uninitialized_variables()})
    with pytest.raises(RuntimeError, match=f"`{check}` reports as uninitialized: weight"):
        checking.prepare_session("", init_fn=sessions.append)
    with pytest.raises(RuntimeError, match="closed Session"):
        sessions[0].run([])


def test_misuse(manager):
    with pytest.raises(ValueError, match="local_init_op"):
        manager(ready_for_local_init_op=tf.no_op())
    with pytest.raises(RuntimeError, match="init_op"):
        manager().prepare_session("")
    with pytest.raises(ValueError, match="both"):
        manager().recover_session("", None, "directory", "directory/model")


def test_refuses_the_run_options_of_a_strategy(graph):
    with pytest.raises(TypeError, match=r"tf\.compat\.v1\.RunOptions"):
        SessionManager(local_init_run_options=tf.distribute.RunOptions())


@pytest.mark.sampled(0)
def test_local_init_runs_a_collective_with_its_graph_key():
    """In a process of its own, because one failed collective fails all later ones."""
    output = run_script("""
        import tensorflow as tf
        import mirrorflow
        from tests.v1.support import config, v1

        KEY = 2_000_000_000
        seen, run = [], v1.Session.run

        def watched(self, fetches, feed_dict=None, options=None, run_metadata=None):
            if options is not None:
                seen.append(options.experimental.collective_graph_key)
            return run(self, fetches, feed_dict, options, run_metadata)

        v1.Session.run = watched

        def supervised(is_chief):
            def start(manager):
                supervisor = v1.train.Supervisor(is_chief=is_chief, session_manager=manager)
                return supervisor.prepare_or_wait_for_session("", config(), False, 30, False)

            return start

        for start in (
            lambda manager: manager.prepare_session("", config=config()),
            lambda manager: manager.recover_session("", config=config())[0],
            lambda manager: manager.wait_for_session("", config(), 30),
            supervised(is_chief=True),
            supervised(is_chief=False),
        ):
            with tf.Graph().as_default():
                totals = []
                for rank in range(2):
                    with tf.device(f"CPU:{rank}"):
                        total = tf.raw_ops.CollectiveReduce(
                            input=[rank + 1.0], group_size=2, group_key=KEY, instance_key=KEY,
                            merge_op="Add", final_op="Id", subdiv_offsets=[0], timeout_seconds=30,
                        )
                        totals.append(v1.get_local_variable(f"total_{rank}", initializer=total))
                options = v1.RunOptions()
                options.experimental.collective_graph_key = KEY + 1
                manager = mirrorflow.v1.SessionManager(
                    v1.local_variables_initializer(),
                    v1.report_uninitialized_variables(),
                    local_init_run_options=options,
                )
                with start(manager) as session:
                    print([float(total[0]) for total in session.run(totals)], seen)
                seen.clear()
    """)
    assert output.splitlines() == ["[3.0, 3.0] [2000000001]"] * 5
