"""A hand-written training loop on two replicas, on scikit-learn's handwritten digits."""

import keras
import tensorflow as tf
from sklearn import datasets

import mirrorflow

BATCH_SIZE = 64
EPOCHS = 10


def main() -> None:
    strategy = mirrorflow.MirroredStrategy(mirrorflow.testing.logical_cpus(2))
    keras.utils.set_random_seed(0)
    pixels, labels = datasets.load_digits(return_X_y=True)
    rows = tf.data.Dataset.from_tensor_slices(((pixels / 16).astype("float32"), labels))
    batches = strategy.experimental_distribute_dataset(rows.shuffle(len(labels)).batch(BATCH_SIZE))

    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        )
        optimizer = keras.optimizers.Adam(5e-3)
        accuracy = keras.metrics.SparseCategoricalAccuracy()

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            losses = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
            # Gradients are summed over the replicas, so divide by the global batch size.
            loss = tf.nn.compute_average_loss(losses, global_batch_size=BATCH_SIZE)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(y, logits)
        return losses

    @tf.function
    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, batch), axis=0)

    for epoch in range(1, EPOCHS + 1):
        accuracy.reset_state()
        loss = sum(step(batch) for batch in batches) / len(labels)
        print(f"Epoch {epoch}: loss {loss:.3f}, training accuracy {accuracy.result():.2%}")


if __name__ == "__main__":
    main()
