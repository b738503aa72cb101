"""A `fit` step between hosts whose links are so slow that sending matters. It needs root.

The hosts are network namespaces, and `tc` limits what each sends.
"""

import functools
import itertools
import json
import os
import statistics
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import devices, harness, network, workers
from mirrorflow.core import spans

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
WANTED = flags.DEFINE_list("tables", "overlap,model", "Which tables to make.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per model and rival.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time RIVAL MODEL [ARGUMENT] in this job.")

COMPUTING, SENDING, OURS, SHARDED = "computing", "sending", "mirrorflow", "sharded weights"
MODULE, LIBRARY = "benchmarks.limited_link", workers.OURS[1]
#: TCP's payload in an Ethernet frame.
PAYLOAD = 1448 / 1514


@functools.cache
def sizes_of(name: str) -> tuple[int, int, int]:
    """Bytes of the dense gradients, and of the global batch's sparse ones and its input."""
    import tensorflow as tf

    from benchmarks.workloads import WORKLOADS

    model, batch = WORKLOADS[name].compiled_model(), WORKLOADS[name].batch()
    with tf.GradientTape() as tape:
        outputs = model(batch[0])
    gradients = tape.gradient(outputs, model.trainable_variables)
    dense = [one for one in gradients if isinstance(one, tf.Tensor)]
    sparse = tf.nest.flatten([one for one in gradients if not isinstance(one, tf.Tensor)], True)
    return (
        sum(one.numpy().nbytes for one in dense),
        sum(one.numpy().nbytes for one in sparse),
        sum(array.nbytes for array in batch),
    )


def chiefs_bytes(name: str, count: int, *, sharded: bool = False) -> int:
    """The least that it can send in a step. Sharded weights are gathered for both passes."""
    dense, sparse, batch = sizes_of(name)
    return ((3 if sharded else 2) * dense + sparse + batch) * (count - 1) // count


def time_sending(size: int) -> None:
    """Each host sends that many bytes to the next, with bare MPI."""
    workers.strategy_for(LIBRARY)
    from mpi4py import MPI

    world, outgoing, incoming = MPI.COMM_WORLD, bytes(size), bytearray(size)
    target, source = ((world.rank + way) % world.size for way in (1, -1))
    harness.time_calls(lambda: world.Sendrecv(outgoing, target, 0, incoming, source), warm_up=3)


def measure(rival: str, name: str, argument: str = "") -> None:
    if rival == SENDING:
        time_sending(int(argument))
    elif rival == workers.TORCH:
        from benchmarks import torch_workloads

        workers.join_torch()
        harness.time_calls(torch_workloads.training_step(name), warm_up=5)
    else:
        if argument and json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
            spans.recorder = spans.Recorder(argument, 100_000)
        os.environ["MIRRORFLOW_SHARD_WEIGHTS"] = str(rival == SHARDED)
        strategy = workers.strategy_for(LIBRARY)
        from benchmarks import keras_timing

        keras_timing.time_fit(strategy, name)


def alternate(hosts: network.Network, rivals: dict[str, list[str]], rounds: int) -> harness.Samples:
    """Computing is the same job in shared memory, where sending is almost free."""
    places = {rival: hosts.size if rival == COMPUTING else hosts for rival in rivals}
    return harness.alternate(MODULE, rivals, rounds, places)


def balanced_rate(hosts: network.Network, name: str) -> float:
    """The bytes per second at which sending takes as long as computing."""
    (milliseconds,) = alternate(hosts, {COMPUTING: [COMPUTING, name]}, 1)[COMPUTING]
    return chiefs_bytes(name, hosts.size) / PAYLOAD / milliseconds * 1000


def idle_ends(path: Path) -> list[float]:
    """A step's median milliseconds before its first gradients leave, and after its last come."""
    sent = [span for span in spans.read(path) if span.kind == spans.COMMUNICATION]
    ends = [index for index, span in enumerate(sent) if span.name == "the end of a step of `fit`"]
    rows = []
    for before, last in itertools.pairwise(ends):
        own = [one for one in sent[before:last] if one.name.endswith(("gradients", "in a step"))]
        sums = [span for span in own if span.name == "a sum of gradients"]
        first = sums[1] if len(sums) > 1 else own[0]  # Several begin with their header.
        rows.append((first.start - sent[before].end, sent[last].end - own[-1].end))
    return [1000 * statistics.median(column) for column in zip(*rows, strict=True)]


def print_overlap() -> None:
    peers = [workers.TORCH] if workers.TORCH in workers.libraries() else []
    print(f"\nMilliseconds per step, 2 workers, medians of {ROUNDS.value} rounds\n")
    harness.print_header(
        *("Model", "Mbit/s", COMPUTING, SENDING, OURS, *peers),
        *("Over the longer", *["Speed-up"] * len(peers), "Before sending", "After sending"),
    )
    for name in MODELS.value:
        with network.of_hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
            hosts.limit(rate := balanced_rate(hosts, name))
            timeline = Path(folder, "spans")
            rivals = {rival: [rival, name] for rival in (COMPUTING, SENDING, OURS, *peers)}
            rivals[SENDING].append(str(chiefs_bytes(name, 2)))
            rivals[OURS].append(str(timeline))
            samples = alternate(hosts, rivals, ROUNDS.value)
            samples["longer"] = [*map(max, samples[COMPUTING], samples[SENDING])]
            pairs = [(OURS, "longer"), *((peer, OURS) for peer in peers)]
            harness.print_row(
                name,
                f"{8 * rate / 1e6:.0f}",
                *(f"{statistics.median(samples[rival]):.1f}" for rival in rivals),
                *(harness.spread(harness.ratios(samples, *pair)) for pair in pairs),
                *(f"{part:.1f}" for part in idle_ends(timeline)),
            )


def print_model() -> None:
    """Sending takes three times as long as computing here, so that its term is what is checked."""
    print(f"\nMilliseconds per step against the cost model, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Model", "Workers", "Weights", "Mbit/s", COMPUTING, "Step", "Over model")
    for name, count in itertools.product(MODELS.value[:1], (2, 4)):
        with network.of_hosts(count) as hosts:
            hosts.limit(rate := balanced_rate(hosts, name) / 3)
            rivals = {rival: [rival, name] for rival in (COMPUTING, OURS, SHARDED)}
            samples = alternate(hosts, rivals, ROUNDS.value)
        for rival in OURS, SHARDED:
            sending = 1000 * chiefs_bytes(name, count, sharded=rival == SHARDED) / PAYLOAD / rate
            samples["model"] = [one + sending for one in samples[COMPUTING]]
            harness.print_row(
                *(name, count, "Sharded" if rival == SHARDED else "Whole", f"{8 * rate / 1e6:.0f}"),
                *(f"{statistics.median(samples[one]):.1f}" for one in (COMPUTING, rival)),
                harness.spread(harness.ratios(samples, rival, "model")),
            )


def main(argv: list[str]) -> None:
    if MEASURE.value:
        measure(*argv[1:])
    elif not network.is_possible():
        print("The limited link is left out: network namespaces need root on Linux.")
    else:
        os.environ |= devices.environment()  # The workers get cores, and no GPUs.
        for table in WANTED.value:
            {"overlap": print_overlap, "model": print_model}[table]()


if __name__ == "__main__":
    app.run(main)
