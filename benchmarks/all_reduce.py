"""The time of one all-reduce between processes, from 4 B to 64 MiB, and of each further one."""

import statistics
from collections.abc import Callable

from absl import app, flags

from benchmarks import devices, harness, workers

WORKERS = flags.DEFINE_integer("workers", 2, "Processes to reduce between.", lower_bound=2)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per library.", lower_bound=1)
RIVALS = flags.DEFINE_list("rivals", None, "Which libraries to time, if not all.")
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY in this job.")

BARE, MPI = "bare mpi", workers.OURS[1]
SIZES = {"4 B": 4, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
#: After a first one of 4 B in the same step. Each needs the result of the one before.
FURTHER = 32
PAIRS = [
    *(("tf.distribute", one) for one in (*workers.OURS, workers.NCCL)),
    (workers.TORCH, MPI),
    (MPI, BARE),
    (workers.PLAIN, MPI),
]

#: Given the elements and the all-reduces of a call, returns that call.
Case = Callable[[int, int], Callable[[], object]]


def in_tensorflow(library: str) -> Case:
    import tensorflow as tf

    strategy = workers.strategy_for(library)

    def case(count: int, times: int) -> Callable[[], object]:
        def on_replica(values: tf.Tensor) -> tf.Tensor:
            # tf.distribute refuses a function's argument, which names no device.
            values = tf.identity(values)
            for _ in range(times):
                values = tf.distribute.get_replica_context().all_reduce("SUM", values)
            return values

        reduce = tf.function(lambda values: strategy.run(on_replica, (values,)))
        values = tf.zeros([count])
        return lambda: reduce(values)

    return case


def in_torch() -> Case:
    import torch

    workers.join_torch()

    def case(count: int, times: int) -> Callable[[], object]:
        values = torch.zeros(count, device=devices.for_torch())  # It sums in place.
        return lambda: [torch.distributed.all_reduce(values) for _ in range(times)]

    return case


def in_bare_mpi() -> Case:
    import numpy as np
    from mpi4py import MPI

    def case(count: int, times: int) -> Callable[[], object]:
        values = np.full(count, 0, np.float32)
        return lambda: [MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values) for _ in range(times)]

    return case


def measure(library: str) -> None:
    peers = {workers.TORCH: in_torch, BARE: in_bare_mpi}
    case = peers[library]() if library in peers else in_tensorflow(library)
    harness.time_calls(case(1, 1 + FURTHER), warm_up=5)
    for size in SIZES.values():
        harness.time_calls(case(size // 4, 1), warm_up=5)


def main(argv: list[str]) -> None:
    if MEASURE.value:
        measure(argv[1])
        return
    devices.choose(WORKERS.value)
    print(
        f"Milliseconds per all-reduce, {WORKERS.value} workers, medians of {ROUNDS.value} rounds\n"
    )
    libraries = RIVALS.value or [BARE, *workers.libraries(), workers.PLAIN]
    pairs = [pair for pair in PAIRS if {*pair} <= {*libraries}]
    harness.print_header("Size", *libraries, *map(" / ".join, pairs))
    rivals = {library: [library] for library in libraries}
    many, *results = harness.alternate_cases(
        "benchmarks.all_reduce", rivals, ROUNDS.value, WORKERS.value, 1 + len(SIZES)
    )
    further = {
        name: [(a - b) / FURTHER for a, b in zip(many[name], results[0][name], strict=True)]
        for name in libraries
    }
    for size, samples in zip(["4 B, each further", *SIZES], [further, *results], strict=True):
        medians = [f"{statistics.median(samples[library]):.3g}" for library in libraries]
        ratios = [harness.spread(harness.ratios(samples, *pair)) for pair in pairs]
        harness.print_row(size, *medians, *ratios)


if __name__ == "__main__":
    app.run(main)
