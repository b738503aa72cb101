"""With a Keras that lacks something that parameter servers need, only Keras is refused."""

import pytest
import tensorflow as tf

from mirrorflow.errors import CompatibilityError
from mirrorflow.keras import features
from tests.keras.support import network
from tests.keras.test_missing_internals import lacking, needed_by
from tests.parameter_server.support import on_the_cluster


@pytest.mark.cpus_only
@pytest.mark.sampled(0)
@on_the_cluster
@pytest.mark.parametrize("name", needed_by(features.SERVERS))
def test_parameter_servers_refuse_keras_alone(chief, name):
    def work(strategy):
        with strategy.scope(), lacking(name):
            with pytest.raises(CompatibilityError, match=f"parameter servers.*`{name}`"):
                network()
            return float(tf.Variable(2.0).assign_add(1.0))

    assert chief(work) == 3
