"""The share of a ResNet50 step on 2 workers that goes to BatchNormalization's whole-batch sums."""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import harness
from mirrorflow.core import spans

SIDE = flags.DEFINE_integer("side", 224, "An image's width and height.", lower_bound=32)
ROWS = flags.DEFINE_integer("rows", 16, "The global batch.", lower_bound=2)
STEPS = flags.DEFINE_integer("steps", 8, "Steps to time, after two others.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Train in this job, and record in FOLDER.")


def train(folder: str) -> None:
    import keras
    import tensorflow as tf

    import mirrorflow

    spans.recorder = spans.Recorder(tempfile.mkstemp(dir=folder)[1], 1_000_000)
    with mirrorflow.MultiWorkerMirroredStrategy().scope():
        model = keras.applications.ResNet50(weights=None, input_shape=(SIDE.value, SIDE.value, 3))
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
    images = tf.random.stateless_uniform([ROWS.value, SIDE.value, SIDE.value, 3], [0, 0])
    batch = images, tf.range(ROWS.value) % 1000
    batches = tf.data.Dataset.from_tensors(batch).repeat(STEPS.value + 2)
    model.fit(batches, shuffle=False, verbose=0)


def steps_in(path: Path) -> list[tuple[float, ...]]:
    """Each one's seconds, its sums before the gradients', their seconds, and the waits in those."""
    sent = [span for span in spans.read(path) if span.kind == spans.COMMUNICATION]
    ends = [index for index, span in enumerate(sent) if span.name == "the end of a step of `fit`"]
    rows = []
    for before, last in itertools.pairwise(ends[1:]):
        sums = [span for span in sent[before:last] if span.name == "a sum in a step"]
        seconds = sum(span.end - span.start for span in sums), sum(span.waited for span in sums)
        rows.append((sent[last].end - sent[before].end, len(sums), *seconds))
    return rows


def main(argv: list[str]) -> None:
    if MEASURE.value:
        train(argv[1])
        return
    with tempfile.TemporaryDirectory() as folder:
        job = ["-m", "mirrorflow", "run", "-n", "2", "-m", "benchmarks.batch_norm", "--measure"]
        command = [sys.executable, *job, *sys.argv[1:], folder]
        subprocess.run(command, env=harness.environment(), check=True)
        rows = [row for path in Path(folder).iterdir() for row in steps_in(path)]
    print(f"ResNet50, {ROWS.value} images of side {SIDE.value}, the steps of both workers\n")
    harness.print_header("Step, ms", "Sums", "Share of the step, %", "Waiting for the other, %")
    harness.print_row(
        f"{1000 * statistics.median(row[0] for row in rows):.0f}",
        rows[0][1],
        *(harness.spread([100 * row[column] / row[0] for row in rows]) for column in (2, 3)),
    )


if __name__ == "__main__":
    app.run(main)
