import numpy as np
import tensorflow_model_optimization as tfmot
import tf_keras

from tests.keras.support import regression, scope, train
from tests.workers.support import like_one_device


def optimized(strategy, wrap, callbacks=()):
    """Trains a model, and then what `wrap` makes of it."""
    tf_keras.utils.set_random_seed(0)
    with scope(strategy):
        layers = [tf_keras.layers.Dense(8, "relu"), tf_keras.layers.Dense(2)]
        model = tf_keras.Sequential([tf_keras.Input((5,)), *layers])
        model.compile("sgd", "mse")
    train(model, *regression(21), batch_size=8)
    with scope(strategy):
        model = wrap(model)
        model.compile(tf_keras.optimizers.SGD(0.05), "mse")
    return model, train(model, *regression(21), batch_size=8, epochs=3, callbacks=callbacks)


def test_pruning(job):
    def work(strategy):
        pruning = tfmot.sparsity.keras
        schedule = pruning.PolynomialDecay(0.1, 0.5, begin_step=0, end_step=6, frequency=2)
        model, result = optimized(
            strategy,
            lambda model: pruning.prune_low_magnitude(model, schedule),
            [pruning.UpdatePruningStep()],
        )
        weights = pruning.strip_pruning(model).get_weights()
        assert np.mean(weights[0] == 0) == 0.5
        return result, weights

    like_one_device(job, work)


def test_quantization_aware_training(job):
    def work(strategy):
        model, result = optimized(strategy, tfmot.quantization.keras.quantize_model)
        return result, model.predict(regression(5)[0], verbose=0)

    like_one_device(job, work)


def test_clustering(job):
    def work(strategy):
        clustering = tfmot.clustering.keras
        start = clustering.CentroidInitialization.LINEAR
        model, result = optimized(strategy, lambda one: clustering.cluster_weights(one, 4, start))
        weights = clustering.strip_clustering(model).get_weights()
        assert len(np.unique(weights[0])) == 4
        return result, weights

    like_one_device(job, work)
