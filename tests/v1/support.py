"""Helpers for tests that build a graph."""

import tensorflow as tf

from tests.hardware import ON_GPUS

v1 = tf.compat.v1


def config(cpus=4):
    """On GPUs, even a plain int32 variable or an assertion needs soft placement."""
    return v1.ConfigProto(
        device_count={"CPU": cpus}, allow_soft_placement=ON_GPUS, operation_timeout_in_ms=30_000
    )


def initialize(session):
    session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])


def copies(session, variable):
    return [copy.tolist() for copy in session.run(list(getattr(variable, "values", [variable])))]


def on_read(value, aggregation, **options):
    return tf.Variable(
        value,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=getattr(tf.VariableAggregation, aggregation),
        **options,
    )
