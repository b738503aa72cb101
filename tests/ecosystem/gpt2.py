"""A small GPT-2 with random weights, and a text for it."""

import keras
import keras_hub
import numpy as np

_WORDS = np.random.default_rng(0).choice(["the", "red", "fox", "ran", "home", "café"], (21, 6))
#: Batches of 8 leave one of 5, which two replicas share unevenly.
LINES = [" ".join(row[: 2 + index % 5]) for index, row in enumerate(_WORDS)]


def save_preset(folder, dropout=0.1):
    # GPT-2 writes each byte as one of these characters.
    characters = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
    tokens = [*characters, "th", "the", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer(vocabulary, ["t h", "th e"])
    keras.utils.set_random_seed(1)
    backbone = keras_hub.models.GPT2Backbone(len(tokens), 2, 2, 32, 64, dropout, 64)
    for weight in backbone.weights:  # At GPT-2's own scale, it would only repeat its last token.
        if weight.ndim > 1:
            weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=32)
    keras_hub.models.GPT2CausalLM(backbone, preprocessor).save_to_preset(str(folder))
    return str(folder)
