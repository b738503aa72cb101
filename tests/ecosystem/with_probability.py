import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tests.keras.support import dataset, regression, scope, train
from tests.workers.support import like_one_device

tfd = tfp.distributions


def posteriors():
    """The default initializers are shared, and take a seed at their first use in a process."""
    normal = tf_keras.initializers.RandomNormal
    make = tfp.layers.default_mean_field_normal_fn(False, normal(0, 0.3, 1), normal(-1, 0.1, 2))
    return {"kernel_posterior_fn": make, "bias_posterior_fn": make}


HIDDEN = {
    "plain": lambda: [tf_keras.layers.Dense(4, "tanh")],
    "reparameterization": lambda: [tfp.layers.DenseReparameterization(4, "tanh", **posteriors())],
    "flipout": lambda: [tfp.layers.DenseFlipout(4, "tanh", seed=3, **posteriors())],
    "latent": lambda: [
        tf_keras.layers.Dense(tfp.layers.IndependentNormal.params_size(3)),
        tfp.layers.IndependentNormal(
            3,
            activity_regularizer=tfp.layers.KLDivergenceRegularizer(
                tfd.Independent(tfd.Normal(tf.zeros(3), 1), 1)
            ),
        ),
        tf_keras.layers.Activation("tanh"),
    ],
}


@pytest.mark.parametrize("hidden", HIDDEN)
def test_layers_in_fit(job, hidden):
    def work(strategy):
        tf_keras.utils.set_random_seed(0)
        with scope(strategy):
            head = [tf_keras.layers.Dense(4), tfp.layers.IndependentNormal(2)]
            model = tf_keras.Sequential([tf_keras.Input((5,)), *HIDDEN[hidden](), *head])
            model.compile(
                tf_keras.optimizers.SGD(0.01, clipnorm=1), lambda y, guess: -guess.log_prob(y)
            )
        return train(model, *regression(21), batch_size=8, epochs=2)

    like_one_device(job, work)


def test_a_trainable_distribution_in_run(job):
    def work(strategy):
        strategy = strategy or tf.distribute.get_strategy()
        with strategy.scope():
            scale = tfp.util.TransformedVariable(tf.ones(5), tfp.bijectors.Softplus())
            normal = tfd.MultivariateNormalDiag(tf.Variable(tf.zeros(5)), scale)
            optimizer = tf_keras.optimizers.Adam(0.1)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(-normal.log_prob(x), global_batch_size=8)
            optimizer.minimize(loss, normal.trainable_variables, tape)

        for x in strategy.experimental_distribute_dataset(dataset(regression(21)[0], 8)):
            strategy.run(step, args=(x,))
        return normal.mean().numpy(), normal.stddev().numpy()

    like_one_device(job, work)
