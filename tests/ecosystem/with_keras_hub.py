"""What users do with a KerasHub model, on a small one."""

import keras
import keras_hub
import numpy as np
import pytest

from tests.ecosystem import gpt2
from tests.keras.support import assert_close, scope
from tests.workers.support import like_one_device

PROMPTS = ["the red", "fox"]


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    return gpt2.save_preset(tmp_path_factory.mktemp("preset"))


def loaded(strategy, preset, sampler=lambda: "greedy", lora=True):
    keras.utils.set_random_seed(0)
    with scope(strategy):
        model = keras_hub.models.CausalLM.from_preset(preset)
        if lora:
            model.backbone.enable_lora(4)
            for weight in model.trainable_weights:  # `save_lora_weights` leaves the biases out.
                weight.trainable = "lora" in weight.name
        model.compile(keras.optimizers.SGD(0.1), sampler=sampler())
    return model


def train(model, **options):
    logs = model.fit(gpt2.LINES, batch_size=8, shuffle=False, verbose=0, **options).history
    return logs, [weight.numpy() for weight in model.trainable_weights]


def is_chief(strategy):
    return strategy is None or strategy.extended.should_checkpoint


@pytest.mark.parametrize("lora", [True, False])
def test_raw_strings_in_fit_evaluate_and_predict(job, preset, lora):
    def work(strategy):
        model = loaded(strategy, preset, lora=lora)
        trained = train(model, epochs=2, validation_data=(gpt2.LINES[:5],))
        logs = model.evaluate(gpt2.LINES, batch_size=8, verbose=0)
        return trained, logs, model.predict(gpt2.LINES[:3], verbose=0)

    like_one_device(job, work, atol=1e-5)


SAMPLERS = {
    "greedy": lambda: "greedy",
    "top_k": lambda: "top_k",  # The default. It advances a seed, which is a variable.
    "beam": lambda: keras_hub.samplers.BeamSampler(2),
}


@pytest.mark.parametrize(
    ("sampler", "jit_compile"),
    [("greedy", False), ("top_k", False), ("beam", False), ("top_k", True)],
)
def test_generate_anywhere_between_fits(job, preset, sampler, jit_compile):
    def work(strategy):
        model = loaded(strategy, preset, SAMPLERS[sampler])
        texts = []
        for generates in True, is_chief(strategy):
            train(model)
            model.jit_compile = jit_compile  # For `generate` alone: XLA would draw other masks.
            if generates:
                texts.append(model.generate(PROMPTS, max_length=16))
                with scope(strategy):
                    texts.append(model.generate(PROMPTS, max_length=16))
        return texts, train(model)

    (chiefs, *_) = results = job(work)
    texts, trained = work(None)
    assert chiefs[0] == texts
    assert all(len(text) > len(prompt) for text, prompt in zip(texts[0], PROMPTS, strict=True))
    for result in results:
        assert result[0][:2] == texts[:2]
        assert_close(result[1], trained, atol=1e-5)


def test_the_chief_generates_in_a_callback(job, preset):
    def work(strategy):
        model, texts = loaded(strategy, preset, SAMPLERS["top_k"]), []

        def show(epoch, logs):
            if is_chief(strategy):
                texts.append(model.generate("the", max_length=16))

        train(model, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=show)])
        return texts

    assert job(work)[0] == work(None) != []


def test_what_the_chief_saves_loads_with_and_without_a_strategy(job, preset, tmp_path):
    lora, merged = str(tmp_path / "weights.lora.h5"), str(tmp_path / "merged")

    def predictions(strategy):
        with scope(strategy):
            first, second = map(keras_hub.models.CausalLM.from_preset, (preset, merged))
            first.backbone.load_lora_weights(lora)
        return [model.predict(PROMPTS, verbose=0) for model in (first, second)]

    def work(strategy):
        model = loaded(strategy, preset)
        train(model)
        if is_chief(strategy):
            model.backbone.save_lora_weights(lora)
            model.save_to_preset(merged)
        strategy.barrier()
        return predictions(strategy)

    model = loaded(None, preset)
    before = model.predict(PROMPTS, verbose=0)
    train(model)
    wanted = model.predict(PROMPTS, verbose=0)
    assert np.abs(wanted - before).max() > 0.01
    for result in *job(work), predictions(None):
        assert_close(result, [wanted, wanted], atol=1e-5)
