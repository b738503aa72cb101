"""What `jit_compile="auto"` means. The simulated GPU has no XLA, and ignores the marks for it."""

import keras
import pytest

import mirrorflow
from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.keras.fit import on_gpus
from mirrorflow.partition.program import Program
from tests import simulated_gpu
from tests.keras.support import assert_close, build, network, regression, train
from tests.support import central, mirrored
from tests.workers.support import on, worker

X, Y = regression(16)


@pytest.fixture
def with_xla(monkeypatch):
    monkeypatch.setattr(on_gpus, "has_xla", lambda _: True)


def test_xla_is_on_where_a_trial_of_it_works(pair):
    assert on_gpus.has_xla("CPU:0")
    assert build(pair).jit_compile is on_gpus.has_xla("GPU:0") is not simulated_gpu.is_loaded()


def test_the_stretches_are_marked_and_the_sums_are_not(pair, with_xla, monkeypatch):
    made, function = [], Program.function
    monkeypatch.setattr(Program, "function", lambda *a: made.append(function(*a)) or made[-1])
    result = train(build(pair), X, Y, batch_size=8)
    assert_close(result, train(build(None), X, Y, batch_size=8))
    ops = made[0].graph.get_operations()
    marked = {op.type for op in ops if "_XlaCompile" in op.node_def.attr}
    assert {"MatMul", "TanhGrad"} <= marked
    assert "NcclAllReduce" not in marked


def test_it_is_off_where_keras_or_the_strategy_cannot_use_it(pair, with_xla):
    def unsupported():
        layer = keras.layers.Dense(2)
        layer.supports_jit = False
        return network(layer)

    assert build(pair).jit_compile
    assert not build(pair, jit_compile=False).jit_compile
    assert not build(pair, unsupported).jit_compile
    on_cpus = mirrorflow.MirroredStrategy(["CPU:0", "CPU:1"])
    for strategy in on_cpus, central(), mirrored(1), mirrored(shard_weights=True):
        assert not build(strategy).jit_compile


@pytest.mark.sampled(gpus=0)
@on("2x1-nccl")
def test_workers_whose_copies_would_round_differently_are_refused(job):
    def work(strategy):
        model = build(strategy, jit_compile=bool(worker(strategy)))
        with pytest.raises(ReplicaMismatchError, match=r"under XLA.* on worker 1"):
            train(model, X, Y, batch_size=8)

    job(work)
