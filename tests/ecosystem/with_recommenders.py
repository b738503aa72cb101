import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras

from tests.keras.support import dataset, scope
from tests.workers.support import like_one_device

USERS, FILMS = [f"user {n}" for n in range(12)], [f"film {n}" for n in range(20)]
_rng = np.random.default_rng(0)
RATINGS = {
    "user": _rng.choice(USERS, 37),
    "film": _rng.choice(FILMS, 37),
    "stars": _rng.uniform(1, 5, (37, 1)).astype("float32"),
}


def tower(names):
    lookup = tf_keras.layers.StringLookup(vocabulary=names)
    return tf_keras.Sequential([lookup, tf_keras.layers.Embedding(len(names) + 1, 8)])


class TwoTowers(tfrs.Model):
    """Retrieval takes the batch's other rows as negatives, so its loss needs the whole batch."""

    def __init__(self, **options):
        super().__init__()
        self.users, self.films = tower(USERS), tower(FILMS)
        self.rating = tf_keras.Sequential([tfrs.layers.dcn.Cross(), tf_keras.layers.Dense(1)])
        top_k = tfrs.metrics.FactorizedTopK(self.candidates(), ks=(3, 10))
        self.retrieval = tfrs.tasks.Retrieval(metrics=top_k, **options)
        self.ranking = tfrs.tasks.Ranking(
            tf_keras.losses.MeanSquaredError(), [tf_keras.metrics.RootMeanSquaredError()]
        )

    def candidates(self):
        return dataset(FILMS, 8).map(lambda names: (names, self.films(names)))

    def compute_loss(self, batch, training=False):
        users, films = self.users(batch["user"]), self.films(batch["film"])
        stars = self.rating(tf.concat([users, films], 1))
        found = self.retrieval(users, films, candidate_ids=batch["film"])
        return found + self.ranking(batch["stars"], stars)


@pytest.mark.parametrize("options", [{}, {"num_hard_negatives": 3, "temperature": 0.5}])
def test_retrieval_and_ranking(job, options):
    def work(strategy):
        tf_keras.utils.set_random_seed(0)
        with scope(strategy):
            model = TwoTowers(**options)
            # In one device's graph, the metric's reads of the candidates race with their update.
            model.compile(tf_keras.optimizers.Adagrad(0.1), run_eagerly=strategy is None)
        logs = model.fit(dataset(RATINGS, 16), epochs=2, verbose=0).history
        scores = model.evaluate(dataset(RATINGS, 16), return_dict=True, verbose=0)
        index = tfrs.layers.factorized_top_k.BruteForce(model.users, k=3)
        index.index_from_dataset(model.candidates())
        affinities, films = index(tf.constant(USERS))
        best = [FILMS.index(film.decode()) for film in films.numpy().flat]
        return logs, scores, model.get_weights(), affinities.numpy(), best

    like_one_device(job, work)
