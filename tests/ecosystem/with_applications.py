import keras
import numpy as np
import pytest

from tests.keras.support import build, train
from tests.workers.support import like_one_device


@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetB0"])
def test_a_model_with_batch_normalization_and_dropout(job, name):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 255, (9, 64, 64, 3)).astype("float32"), rng.integers(3, size=9)

    def work(strategy):
        model = build(
            strategy,
            lambda: getattr(keras.applications, name)(
                weights=None, input_shape=x.shape[1:], classes=3
            ),
            lambda: keras.optimizers.SGD(1e-3),
            "sparse_categorical_crossentropy",
        )
        return train(model, x, y, batch_size=9), model.predict(x, verbose=0)

    like_one_device(job, work, atol=1e-5)
