import orbit
import pytest
import tensorflow as tf
import tf_keras

from tests.keras.support import dataset, regression
from tests.workers.support import like_one_device


class Runner(orbit.StandardTrainer, orbit.StandardEvaluator):
    def __init__(self, strategy, in_graph_loop):
        self.strategy = strategy
        layers = [tf_keras.layers.Dense(4, "tanh"), tf_keras.layers.Dense(2)]
        self.model = tf_keras.Sequential([tf_keras.Input((5,)), *layers])
        self.optimizer, self.error = tf_keras.optimizers.Adam(0.05), tf_keras.metrics.Mean()
        training, held_out = (
            orbit.utils.make_distributed_dataset(strategy, batches)
            for batches in (dataset(regression(21), 7).repeat(), dataset(regression(9, 1), 4))
        )
        options = orbit.StandardTrainerOptions(use_tf_while_loop=in_graph_loop)
        orbit.StandardTrainer.__init__(self, training, options)
        orbit.StandardEvaluator.__init__(self, held_out)

    def errors(self, x, y):
        errors = tf_keras.losses.mse(y, self.model(x))
        self.error.update_state(errors)
        return errors

    def train_step(self, iterator):
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(self.errors(x, y), global_batch_size=7)
            self.optimizer.minimize(loss, self.model.trainable_variables, tape)

        self.strategy.run(step, args=next(iterator))

    def eval_step(self, iterator):
        self.strategy.run(self.errors, args=next(iterator))

    def train_loop_end(self):
        logs = {"error": self.error.result()}
        self.error.reset_state()
        return logs

    eval_end = train_loop_end


@pytest.mark.parametrize("in_graph_loop", [True, False])
def test_a_controller_trains_evaluates_and_resumes(job, tmp_path, in_graph_loop):
    def run_until(steps, strategy, folder):
        tf_keras.utils.set_random_seed(0)
        with strategy.scope():
            runner = Runner(strategy, in_graph_loop)
            step = runner.optimizer.iterations
            checkpoint = tf.train.Checkpoint(model=runner.model, optimizer=runner.optimizer)
            controller = orbit.Controller(
                strategy=strategy,
                trainer=runner,
                evaluator=runner,
                global_step=step,
                steps_per_loop=3,
                checkpoint_manager=tf.train.CheckpointManager(
                    checkpoint, folder, 1, step_counter=step, checkpoint_interval=3
                ),
                summary_dir=str(folder / "summaries"),
            )
        start = int(step)
        controller.train(steps)
        return start, controller.evaluate()["error"], runner.model.get_weights()

    def work(strategy):
        resolver = getattr(strategy, "cluster_resolver", None)
        folder = tmp_path / f"{strategy is None}-{resolver and resolver.task_id}"
        return [run_until(n, strategy or tf.distribute.get_strategy(), folder) for n in (6, 12)]

    for first, second in like_one_device(job, work):
        assert (first[0], second[0]) == (0, 6)
