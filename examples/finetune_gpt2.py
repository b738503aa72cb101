"""Fine-tunes distilgpt2 with LoRA on the lines of a text, through KerasHub, and generates text.

pip install '.[hub]'
mirrorflow run -n 2 --max-restarts 3 examples/finetune_gpt2.py --text=book.txt
python examples/finetune_gpt2.py --text=book.txt --preset=folder/with/a/model

Run it again after an interruption, and it carries on. Delete `--output` to start afresh.
"""

import sys
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf
from absl import app, flags, logging

import mirrorflow

TEXT = flags.DEFINE_string("text", None, "A text file in UTF-8.", required=True)
PRESET = flags.DEFINE_string("preset", "hf://distilbert/distilgpt2", "A hub's name, or a folder.")
OUTPUT = flags.DEFINE_string("output", "finetuned", "For checkpoints and the LoRA weights.")
EPOCHS = flags.DEFINE_integer("epochs", 1, "Passes over the text.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8, "Lines over all replicas.", lower_bound=1)
LENGTH = flags.DEFINE_integer("length", 32, "Tokens of a line, at most.", lower_bound=4)
SAVE_EVERY = flags.DEFINE_integer("save_every", 50, "Steps between checkpoints.", lower_bound=1)
PROMPT = flags.DEFINE_string("prompt", "The", "How the generated text begins.")


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Expected a UTF-8 text in {path}, but reading failed ({error}). Name another.")
    if not text.strip():
        sys.exit(f"Expected lines of text in {path}, found none. Name another file.")
    return [*filter(str.strip, text.splitlines())]


def make_model(preset: str, length: int) -> keras_hub.models.CausalLM:
    model = keras_hub.models.CausalLM.from_preset(preset)
    model.preprocessor.sequence_length = length
    model.backbone.enable_lora(rank=4)
    for weight in model.trainable_weights:  # Some biases would train too, and not be saved.
        weight.trainable = "lora" in weight.name
    model.compile(keras.optimizers.AdamW(2e-3), sampler="greedy")
    return model


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # The hub's client would log each request.
    lines, output = read_lines(Path(TEXT.value).expanduser()), Path(OUTPUT.value).expanduser()
    # The model's preprocessor turns the strings into tokens.
    dataset = tf.data.Dataset.from_tensor_slices(lines).shuffle(len(lines), seed=0)
    dataset = dataset.batch(BATCH_SIZE.value)

    strategy = mirrorflow.MultiWorkerMirroredStrategy()  # Without a cluster, the only worker.
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make_model(PRESET.value, LENGTH.value)
    resume = mirrorflow.keras.Resume(output / "checkpoints", every_steps=SAVE_EVERY.value)
    model.fit(dataset, epochs=EPOCHS.value, shuffle=False, callbacks=[resume], verbose=2)
    loss, _ = model.evaluate(lines[:32], batch_size=BATCH_SIZE.value, verbose=0)

    if strategy.extended.should_checkpoint:  # The chief.
        model.backbone.save_lora_weights(output / "weights.lora.h5")
        print(f"Replicas: {strategy.num_replicas_in_sync}")
        print(f"Loss on the first lines: {loss:.6f}")
        print(f"Generated: {model.generate(PROMPT.value, max_length=LENGTH.value)!r}")


if __name__ == "__main__":
    app.run(main)
