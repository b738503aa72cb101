import keras
import keras_tuner
import pytest

from tests.keras.support import network, regression
from tests.workers.support import like_one_device

TUNERS = {
    "RandomSearch": {"max_trials": 3},
    "Hyperband": {"max_epochs": 2, "factor": 2},  # It goes on from earlier trials' files.
}


def build(hp):
    keras.utils.set_random_seed(0)
    model = network(keras.layers.Dense(hp.Int("units", 2, 9), "relu"), keras.layers.Dropout(0.2))
    model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1)), "mse")
    return model


@pytest.mark.parametrize("kind", TUNERS)
def test_a_search_finds_the_same_model(job, tmp_path, kind):
    x, y = regression(30)

    def work(strategy):
        tuner = getattr(keras_tuner, kind)(
            build,
            "val_loss",
            seed=1,
            distribution_strategy=strategy,
            directory=tmp_path / ("one" if strategy is None else "many"),
            **TUNERS[kind],
        )
        tuner.search(x, y, batch_size=7, epochs=2, validation_split=0.3, shuffle=False, verbose=0)
        trials = tuner.oracle.get_best_trials(10)
        assert {trial.status for trial in tuner.oracle.trials.values()} == {"COMPLETED"}
        (best,) = tuner.get_best_models()
        return [(t.hyperparameters["rate"], t.score) for t in trials], best.predict(x, verbose=0)

    like_one_device(job, work)
