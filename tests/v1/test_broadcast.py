"""`broadcast_global_variables` and its hook."""

import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import ContextError
from mirrorflow.v1 import BroadcastGlobalVariablesHook, broadcast_global_variables
from tests.support import mirrored
from tests.v1.support import config, copies, on_read, v1


def drift(variable):
    """An op that gives each copy its replica's id, plus one."""
    return tf.group([copy.assign(rank + 1.0) for rank, copy in enumerate(variable.values)])


@pytest.mark.parametrize("root", [0, 2])
def test_one_op_for_all_global_variables(session, control_flow, root):
    with mirrored(3).scope():
        weight, mean, total = tf.Variable(0.0), on_read(0.0, "MEAN"), on_read(0.0, "SUM")
        local = v1.get_local_variable("local", [])
    plain = tf.Variable(7.0)
    broadcast = broadcast_global_variables(root)
    assert isinstance(broadcast, tf.Operation)
    session.run([plain.initializer, *map(drift, (weight, mean, total, local))])
    session.run(broadcast)
    assert copies(session, weight) == copies(session, mean) == [root + 1.0] * 3
    assert copies(session, total) == copies(session, local) == [1.0, 2.0, 3.0]
    assert session.run(plain) == 7.0


def test_the_roots_copy_decides_what_is_initialized(pair, session, control_flow):
    with pair.scope():
        nowhere, on_root, elsewhere = (tf.Variable(4.0, name=name) for name in "abc")
        broadcast = broadcast_global_variables(1)
    with tf.control_dependencies([broadcast]):
        missing = v1.report_uninitialized_variables()
    session.run([on_root.values[1].initializer, elsewhere.values[0].initializer])
    assert session.run(missing).tolist() == [b"a", b"c"]
    assert copies(session, on_root) == [4.0, 4.0]
    assert session.run(elsewhere.values[0]) == 4.0
    session.run(drift(nowhere))
    session.run(broadcast)
    assert copies(session, nowhere) == [2.0, 2.0]


def test_every_strategy(strategy, session):
    with strategy.scope():
        weight = tf.Variable(3.0)
    session.run(weight.initializer)
    session.run(broadcast_global_variables(strategy.num_replicas_in_sync - 1))
    assert set(copies(session, weight)) == {3.0}
    with pytest.raises(ValueError, match="root_rank"):
        broadcast_global_variables(strategy.num_replicas_in_sync)


def test_broadcast_variables_returns_the_op_to_run(pair, session):
    with pair.scope():
        weight = tf.Variable(0.0)
    broadcast = mirrorflow.broadcast_variables([weight], 1)
    session.run(drift(weight))
    assert copies(session, weight) == [1.0, 2.0]
    session.run(broadcast)
    assert copies(session, weight) == [2.0, 2.0]


def test_misuse():
    with pytest.raises(ContextError, match=r"Use `mirrorflow\.broadcast_variables"):
        broadcast_global_variables(0)
    with pytest.raises(TypeError, match="root_rank"):
        BroadcastGlobalVariablesHook("chief")


def test_hook_runs_once_in_each_graph(pair, tmp_path, caplog):
    hook = BroadcastGlobalVariablesHook(1)

    def start(scaffold, weight):
        creator = v1.train.ChiefSessionCreator(scaffold, config=config())
        with v1.train.MonitoredSession(creator, [hook]) as session:
            return copies(session, weight)

    for _ in range(2):
        with tf.Graph().as_default():
            with pair.scope():
                weight = tf.Variable(0.0)
            scaffold = v1.train.Scaffold(init_op=drift(weight))
            assert start(scaffold, weight) == [2.0, 2.0]
            assert start(scaffold, weight) == [1.0, 2.0]
            caplog.clear()
            v1.train.export_meta_graph(str(tmp_path / "graph.meta"))
            assert "Error encountered" not in caplog.text
