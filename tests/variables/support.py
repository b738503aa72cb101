"""Makes every kind of write, in every context, under mirrorflow or `tf.distribute`."""

import tensorflow as tf

Aggregation = tf.VariableAggregation
ON_READ = tf.VariableSynchronization.ON_READ
ON_WRITE = tf.VariableSynchronization.ON_WRITE

ASSIGNMENTS = ["assign", "assign_add", "assign_sub"]
SCATTERS = [f"scatter_{name}" for name in ("update", "add", "sub", "mul", "div", "min", "max")]
CONTEXTS = ["replica", "cross_replica", "update", "outside"]


def make(strategy, value, synchronization=ON_WRITE, aggregation=Aggregation.NONE, **options):
    with strategy.scope():
        return tf.Variable(
            value, synchronization=synchronization, aggregation=aggregation, **options
        )


def write(strategy, variable, method, context, operands, traced=False):
    """`operands[i]` is replica i's `(values, indices)`; outside replicas, the first is used."""

    def apply(target, rank=0):
        values, indices = operands[rank]
        values = tf.constant(values, variable.dtype)
        operand = tf.IndexedSlices(values, tf.constant(indices)) if method in SCATTERS else values
        getattr(target, method)(operand)

    def in_replica():
        rank = tf.distribute.get_replica_context().replica_id_in_sync_group
        apply(variable, int(tf.get_static_value(rank)))

    def call():
        if context == "replica":
            strategy.run(in_replica)
        elif context == "outside":
            apply(variable)
        else:
            with strategy.scope():
                if context == "update":
                    strategy.extended.update(variable, apply, group=False)
                else:
                    apply(variable)

    (tf.function(call, autograph=False) if traced else call)()
