"""What callbacks hold comes back in a resumed run, or is refused."""

import collections
import dataclasses
import datetime
import enum
import itertools
import json
import pathlib
import random
import sys
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from mirrorflow.checkpoint import plain
from mirrorflow.errors import CheckpointError
from mirrorflow.keras import Resume
from mirrorflow.keras.callback_state.memory import CallbackMemory
from tests.checkpoint.support import Interrupt, interrupted
from tests.keras.support import build, regression, train
from tests.support import mirrored

Best = collections.namedtuple("Best", "step loss")
Phase = enum.Enum("Phase", "WARM COOL")


@dataclasses.dataclass(slots=True)
class Row:
    step: int


class Meter:
    def __init__(self):
        self.total, self.itself, self.file = 0, self, sys.stderr


class Holder(keras.callbacks.Callback):
    """`update` changes the value in place, or returns another."""

    def __init__(self, make, update):
        super().__init__()
        self.value, self.update = make(), update

    def on_train_batch_end(self, batch, logs=None):
        self.update(self, batch + 1)


def changed(action):
    return lambda holder, n: action(holder.value, n)


def replaced(make):
    return lambda holder, n: setattr(holder, "value", make(holder.value, n))


def as_list(variable):
    return np.asarray(variable.numpy()).tolist()


def nested():
    return collections.defaultdict(lambda: collections.defaultdict(lambda: 5))


def add(mapping, key, n):
    mapping[key] += n


#: How to make it, change it and read it.
IN_PLACE = {
    "defaultdict": (lambda: collections.defaultdict(list), lambda d, n: d[n % 2].append(n), repr),
    "nested": (nested, lambda d, n: add(d[0], n, n), lambda d: dict(d[0])),
    "Counter": (collections.Counter, lambda c, n: c.update([n % 3]), repr),
    "deque": (lambda: collections.deque(maxlen=4), collections.deque.append, repr),
    "OrderedDict": (collections.OrderedDict, lambda d, n: d.update({-n: Best(n, 0.5)}), repr),
    "set": (set, lambda s, n: s.add(frozenset([n])), lambda s: sorted(map(list, s))),
    "records": (list, lambda rows, n: rows.append(Row(n)), repr),
    "object": (Meter, lambda m, n: add(vars(m), "total", n), lambda m: (m.total, m.itself is m)),
    "namespace": (types.SimpleNamespace, lambda s, n: setattr(s, f"a{n}", n), repr),
    "large array": (lambda: np.zeros(1 << 19), lambda a, n: a.put(n, n), np.sum),
    "text array": (lambda: np.array(["no"] * 9), lambda a, n: a.put(n, "ok"), repr),
    "variable": (lambda: tf.Variable(0), lambda v, n: v.assign_add(n), as_list),
    "text variable": (lambda: tf.Variable(""), lambda v, n: v.assign(v + str(n)), as_list),
    "Keras variable": (lambda: keras.Variable(0.0), lambda v, n: v.assign_add(n), as_list),
    "late variables": (list, lambda vs, n: vs.append(tf.Variable(n)), lambda vs: [*map(int, vs)]),
    "late Keras": (list, lambda v, n: v.append(keras.Variable(n)), lambda v: [*map(as_list, v)]),
    "metric": (keras.metrics.Mean, lambda m, n: m.update_state(n), lambda m: float(m.result())),
    "Python": (lambda: random.Random(1), lambda g, n: g.random(), random.Random.random),
    "NumPy": (lambda: np.random.default_rng(1), lambda g, n: g.random(), lambda g: g.random()),
    "RandomState": (lambda: np.random.RandomState(1), lambda g, n: g.randn(), lambda g: g.randn()),
    "TensorFlow": (
        lambda: tf.random.Generator.from_seed(1),
        lambda g, n: g.normal([]),
        lambda g: float(g.normal([])),
    ),
    "seeds": (
        lambda: keras.random.SeedGenerator(1),
        lambda g, n: g.next(),
        lambda g: as_list(g.state),
    ),
    "callback": (
        keras.callbacks.History,
        lambda h, n: h.history.setdefault("n", []).append(n),
        lambda h: h.history,
    ),
}
REPLACED = {
    "namedtuple": (lambda: Best(0, 1.0), lambda best, n: Best(best.step + n, 1 / n)),
    "new deque": (list, lambda last, n: collections.deque([*last, n], 3)),
    "new Counter": (dict, lambda last, n: collections.Counter(last) + collections.Counter([n])),
    "values": (
        list,
        lambda last, n: [
            *last,
            (datetime.datetime(2020, 1, n), datetime.timedelta(n), pathlib.Path(str(n))),
            (bytes([n]), n * 1j, Phase.COOL, range(n), np.float16(n), np.ones((0, 2))),
        ],
    ),
}
CASES = {name: (make, changed(act), read) for name, (make, act, read) in IN_PLACE.items()}
CASES |= {name: (make, replaced(act), repr) for name, (make, act) in REPLACED.items()}


def through_json(state):
    arrays = []
    encoded = plain.encode(state, lambda array: arrays.append(array.copy()) or len(arrays) - 1)
    return plain.decode(json.loads(json.dumps(encoded)), arrays.__getitem__)


@pytest.mark.parametrize("name", CASES)
def test_state_comes_back_with_its_type(name):
    make, update, read = CASES[name]
    wanted, state = Holder(make, update), {}
    for first in 0, 2, 4:
        holder = Holder(make, update)
        held, memory = holder.value, CallbackMemory([holder])
        memory.restore(state)
        for step in first, first + 1:
            holder.on_train_batch_end(step), wanted.on_train_batch_end(step)
        state = through_json(memory.state())
    assert [*state] == [("Holder 1", "value")]
    assert type(holder.value) is type(wanted.value)
    assert read(holder.value) == read(wanted.value)
    assert (holder.value is held) == (name in IN_PLACE)


@pytest.mark.sampled(1, gpus=1)
@pytest.mark.parametrize("strategy_of", [mirrored, lambda: None], ids=["mirrored", "none"])
def test_all_of_it_comes_back_in_fit(tmp_path, strategy_of):
    def run(name, calls=0):
        holders = [Holder(make, update) for make, update, _ in CASES.values()]
        model = build(strategy_of())
        holders[0].trained = [model, model.optimizer, model.layers[0], model.weights]
        callbacks = [Resume(tmp_path / name, 2), *holders, Interrupt(calls)]
        with interrupted(calls):
            train(model, *regression(12), batch_size=2, callbacks=callbacks)
        return [read(one.value) for one, (*_, read) in zip(holders, CASES.values(), strict=True)]

    run("disturbed", 5)
    assert '"trained"' not in (tmp_path / "disturbed/resume-00000002/resume.json").read_text()
    assert run("disturbed") == run("undisturbed")


def test_an_array_that_was_replaced_is_not_written_to():
    def holder():
        return Holder(lambda: data[0], replaced(lambda value, n: value + n))

    data = np.zeros((2, 3))
    first, second = holder(), holder()
    memory = CallbackMemory([first])
    first.on_train_batch_end(0)
    CallbackMemory([second]).restore(through_json(memory.state()))
    assert (second.value.sum(), data.sum()) == (3, 0)


UNSAVABLE = {
    "a DataFrame": (lambda: pd.DataFrame({"a": [0]}), changed(lambda f, n: f.insert(1, "b", n))),
    "a list_iterator": (lambda: iter([0.1, 0.2]), changed(lambda rates, n: next(rates))),
    "a count": (itertools.count, changed(lambda numbers, n: next(numbers))),
    "a cycle": (lambda: itertools.cycle([0.1, 0.2]), changed(lambda rates, n: next(rates))),
    "a zip": (lambda: zip("ab", range(2), strict=True), changed(lambda pairs, n: next(pairs))),
    "a Series": (list, changed(lambda rows, n: rows.append(pd.Series([n])))),
    "a Mean made after": (list, replaced(lambda *_: keras.metrics.Mean())),
    "a Dense built after": (lambda: keras.layers.Dense(1), changed(lambda d, n: d.build([1]))),
}


@pytest.mark.parametrize("what", UNSAVABLE)
def test_state_that_cannot_be_saved_is_refused_once_it_changes(what):
    class Forgetful(Holder):
        def __getstate__(self):
            return {name: one for name, one in vars(self).items() if name != "value"}

    holder, forgetful = Holder(*UNSAVABLE[what]), Forgetful(*UNSAVABLE[what])
    memory = CallbackMemory([holder, forgetful])
    forgetful.on_train_batch_end(0)
    assert not memory.state()
    holder.on_train_batch_end(0)
    with pytest.raises(CheckpointError, match=rf"received {what}.* in `Holder 1.value.*getstate"):
        memory.state()
    assert not memory.take_changes()


def halves():
    rate = 1.0
    while True:
        yield (rate := rate / 2)


def in_turn():
    yield "warm-up"
    yield "decay"


@pytest.mark.parametrize("begun", [0, 1])
@pytest.mark.parametrize("make", [halves, in_turn, lambda: (name for name in "abc")])
def test_a_generator_is_refused_once_it_has_moved_on(make, begun):
    holder = Holder(make, changed(lambda values, n: next(values)))
    assert len([*itertools.islice(holder.value, begun)]) == begun
    memory = CallbackMemory([holder])
    assert not memory.state()
    holder.on_train_batch_end(0)
    with pytest.raises(CheckpointError, match=r"received a generator in `Holder 1.value"):
        memory.state()


def test_a_file_is_not_state_and_stays_the_runs_own(tmp_path):
    def holder():
        return Holder(dict, changed(lambda d, n: d.update(n=n, file=sys.stderr, call=lambda: n)))

    first, second = holder(), holder()
    memories = CallbackMemory([first]), CallbackMemory([second])
    first.on_train_batch_end(4)
    second.value["file"] = sys.stdout
    memories[1].restore(through_json(memories[0].state()))
    assert second.value == {"n": 5, "file": sys.stdout}
