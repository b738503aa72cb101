"""Trains a small transformer to predict the next byte of each line of a text.

python examples/language_model.py --text=book.txt
mirrorflow run -n 2 --max-restarts 3 examples/language_model.py --text=book.txt

Run it again after an interruption, and it carries on. Delete its checkpoints to start afresh.
"""

import sys
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from keras import layers, ops

import mirrorflow

TEXT = flags.DEFINE_string("text", None, "A text file in UTF-8.", required=True)
CHECKPOINTS = flags.DEFINE_string("checkpoints", "checkpoints", "Each text has a folder in it.")
EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the text.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Lines over all replicas.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 64, "Features of each position.", lower_bound=4)
BLOCKS = flags.DEFINE_integer("blocks", 2, "Transformer blocks.", lower_bound=1)
PRECISION = flags.DEFINE_enum(
    "precision", "mixed_bfloat16", ["mixed_bfloat16", "mixed_float16", "float32"], "Keras's policy."
)

#: Token 0 pads, and a byte's token is one above its value.
TOKENS = 257
NEWLINE = ord("\n") + 1
LONGEST_LINE = 96
HEADS = 4


def read_lines(path: Path) -> np.ndarray:
    """A padded row of tokens for each line, between two newlines. A long line makes several."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Expected a UTF-8 text in {path}, but reading failed ({error}). Name another.")
    rows = []
    for line in filter(str.strip, text.splitlines()):
        tokens = np.frombuffer(f"\n{line}\n".encode(), "uint8").astype("int32") + 1
        for start in range(0, len(tokens) - 1, LONGEST_LINE):
            piece = tokens[start : start + LONGEST_LINE + 1]
            rows.append(np.pad(piece, (0, LONGEST_LINE + 1 - len(piece))))
    if len(rows) < 10:
        sys.exit(f"Expected at least 10 lines in {path}, received {len(rows)}. Name a longer text.")
    return np.stack(rows)


def examples(rows: np.ndarray) -> tf.data.Dataset:
    inputs = np.where(rows[:, 1:] > 0, rows[:, :-1], 0)  # The last token predicts nothing.
    return tf.data.Dataset.from_tensor_slices((inputs, rows[:, 1:]))


class Embeddings(layers.Layer):
    """Of a token and of its position. Its mask keeps padding out of the loss and the metric."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = layers.Embedding(TOKENS, width)
        self.positions = layers.Embedding(LONGEST_LINE, width)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return self.tokens(tokens) + self.positions(ops.arange(LONGEST_LINE))

    def compute_mask(self, tokens: tf.Tensor, mask: None = None) -> tf.Tensor:
        return ops.not_equal(tokens, 0)


def make_model(width: int, blocks: int) -> keras.Model:
    tokens = keras.Input((LONGEST_LINE,), dtype="int32")
    x = Embeddings(width)(tokens)
    for _ in range(blocks):
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, width // HEADS)
        x = layers.Add()([x, attention(normal, normal, use_causal_mask=True)])
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(width)(hidden)])
    logits = layers.Dense(TOKENS, dtype="float32")(layers.LayerNormalization()(x))
    model = keras.Model(tokens, logits)
    model.compile(
        keras.optimizers.AdamW(5e-3, global_clipnorm=1.0, gradient_accumulation_steps=2),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    return model


def sample(model: keras.Model) -> str:
    """The likeliest line, one byte at a time."""
    row = np.zeros((1, LONGEST_LINE), "int32")
    row[0, 0], predict = NEWLINE, tf.function(model)
    for position in range(1, LONGEST_LINE):
        token = 1 + np.argmax(predict(row)[0, position - 1, 1:])
        if token == NEWLINE:
            break
        row[0, position] = token
    return bytes((row[row > 0][1:] - 1).tolist()).decode(errors="replace")


def main(_: list[str]) -> None:
    rows = read_lines(Path(TEXT.value).expanduser())
    is_held_out = np.arange(len(rows)) % 10 == 9
    training = examples(rows[~is_held_out]).shuffle(len(rows), seed=0).batch(BATCH_SIZE.value)
    held_out = examples(rows[is_held_out]).batch(BATCH_SIZE.value)

    strategy = mirrorflow.MultiWorkerMirroredStrategy()  # Without a cluster, the only worker.
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(PRECISION.value)
    with strategy.scope():
        model = make_model(WIDTH.value, BLOCKS.value)
    folder = Path(CHECKPOINTS.value, f"{Path(TEXT.value).stem}-{zlib.crc32(rows.data):08x}")
    resume = mirrorflow.keras.Resume(folder, every_steps=20)
    model.fit(training, epochs=EPOCHS.value, shuffle=False, callbacks=[resume], verbose=2)
    loss, accuracy = model.evaluate(held_out, verbose=0)
    if strategy.extended.should_checkpoint:  # The chief.
        print(f"Replicas: {strategy.num_replicas_in_sync}")
        print(f"Held-out loss: {loss:.6f} nats per byte; accuracy: {accuracy:.2%}")
        print(f"Likeliest line: {sample(model)}")


if __name__ == "__main__":
    app.run(main)
