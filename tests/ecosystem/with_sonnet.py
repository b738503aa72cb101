import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

from tests.keras.support import dataset, regression
from tests.support import devices
from tests.workers.support import like_one_device


def trained(strategy, apply_with):
    strategy = strategy or tf.distribute.get_strategy()
    tf.random.set_seed(0)
    with strategy.scope():
        model, apply = snt.nets.MLP([4, 2]), apply_with()
        model(tf.zeros((1, 5)))

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf_keras.losses.mse(y, model(x)), global_batch_size=8)
        apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for batch in strategy.experimental_distribute_dataset(dataset(regression(21), 8)):
        strategy.run(step, args=batch)
    return [variable.numpy() for variable in model.variables]


def keras_optimizer():
    optimizer = tf_keras.optimizers.Adam(0.1)
    return lambda *lists: optimizer.apply_gradients(zip(*lists, strict=True))


def test_modules_train_with_a_keras_optimizer(job):
    like_one_device(job, lambda strategy: trained(strategy, keras_optimizer))


def assert_refused(strategy):
    for name in "SGD", "Momentum", "RMSProp", "Adam":
        optimizer = getattr(snt.optimizers, name)(0.1, 0.9 if name != "SGD" else None)
        with pytest.raises(ValueError, match="Sonnet optimizers are not compatible with"):
            trained(strategy, lambda optimizer=optimizer: optimizer.apply)


def test_its_optimizers_refuse_our_strategies(job):
    job(assert_refused)


def test_its_optimizers_refuse_tensorflows_mirrored_strategy_too():
    assert_refused(tf.distribute.MirroredStrategy(devices(2)))


def test_its_optimizers_take_tensorflows_one_device_strategy_and_its_own():
    for strategy in tf.distribute.OneDeviceStrategy("CPU:0"), snt.distribute.Replicator(devices(2)):
        assert len(trained(strategy, lambda: snt.optimizers.SGD(0.1).apply)) == 4
