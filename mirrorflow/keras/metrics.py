"""Updates each metric as the global batch would, and reads it from the combined state."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileMetrics

from mirrorflow._tf.autograph import unconverted
from mirrorflow.core import context
from mirrorflow.keras import row_wise
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.rows import has_rows
from mirrorflow.keras.step import Step, as_dtype, weighted
from mirrorflow.keras.terms import Kind
from mirrorflow.variables.across_workers import read_together


def all_of(model: Any) -> list[Any]:
    """Also those that a model's own `metrics` property leaves out."""
    held = [metric for layer in model._flatten_layers() for metric in layer._metrics]
    return list({id(metric): metric for metric in [*model.metrics, *held]}.values())


def combined_result(metric: Any, original: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps a metric's `result`."""
    return unconverted(lambda: _combined([metric], original))


def _all_results(original: Callable[..., Any], self: Any) -> Any:
    return _combined(self.metrics, lambda: original(self))


def _combined(metrics: Sequence[Any], result: Callable[[], Any]) -> Any:
    peers, step = others(), Step.current()
    if peers is None or step is None or not peers.can_merge():
        return result()

    def once(_: Any) -> Any:
        with read_together(v._value for metric in metrics for v in metric.variables):
            return result()

    value = peers.merge(once, (), {})
    step.metric_results += keras.tree.flatten(value)
    return value


def global_update(metric: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a metric's `update_state`."""
    if isinstance(metric, CompileMetrics):
        return original  # Its own metrics are wrapped one by one.

    @unconverted
    def update_state(*args: Any, **kwargs: Any) -> Any:
        step = Step.current()
        if step is None or context.peers() is None:
            return original(*args, **kwargs)
        if step.sees_all_rows:
            return None if step.peers.rank else original(*args, **kwargs)
        if not any(map(has_rows, keras.tree.flatten((args, kwargs)))):
            return original(*args, **kwargs)
        reachable = others() is not None and step.peers.can_merge()
        if not reachable or _adds_up(step, metric, args, kwargs):
            if step.rows.real is False:
                return None
            args, kwargs = step.rows.trimmed((args, kwargs))
            return original(*args, **kwargs)
        args, kwargs = step.gathered((args, kwargs))

        # In cross-replica context, the metric's variables act as plain ones do.
        def once(_: Any) -> None:
            with step.entered():
                original(*args, **kwargs)

        return step.peers.merge(once, (), {})

    return update_state


def _adds_up(step: Step, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the replicas' states add up to the state that the global batch gives."""
    update = type(metric).update_state
    if update is not keras.metrics.MeanMetricWrapper.update_state:
        return bool(update.__module__.startswith("keras.src."))
    given = dict(zip(("y_true", "y_pred"), args, strict=False), **kwargs)
    fn, options = metric._fn, metric._fn_kwargs
    if row_wise.is_stock(fn, options, given["y_pred"]):
        return True
    with step.alone(sees_all_rows=False):
        return row_wise.is_row_wise(
            metric, lambda *pair: fn(*pair, **options), given["y_true"], given["y_pred"]
        )


def _update_compiled(
    original: Callable[..., Any], self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> None:
    if Step.current() is None:
        original(self, y_true, y_pred, sample_weight)
        return
    for metric in self.metrics:
        update = metric.update_state
        if "update_state" not in vars(metric):
            update = global_update(metric, update)
        update(y_true, y_pred, sample_weight=sample_weight)


def _replica_step(values: Any) -> Step | None:
    """The step, if `values` is a tensor that stands for this replica's rows only."""
    step = Step.current()
    in_replica = step is not None and not step.sees_all_rows and context.peers() is not None
    return step if in_replica and isinstance(values, tf.Tensor) else None


def _update_mean(
    original: Callable[..., Any], self: Any, values: Any, sample_weight: Any = None
) -> Any:
    """A scalar stands for the whole batch, so the replicas share its one vote."""
    step = _replica_step(values)
    weight_rank = None if sample_weight is None else len(keras.ops.shape(sample_weight))
    if step is None or weight_rank or (has_rows(values) and sample_weight is None):
        return original(self, values, sample_weight)
    if has_rows(values):
        values = tf.reduce_mean(tf.cast(values, self.dtype))
    elif (kind := step.kind(values)) is Kind.SUM:
        values = step.total(values, step.rows.real)
    elif kind is Kind.UNKNOWN and (value := step.recomputed(values)) is not None:
        values = value
    compiled_loss = step.model._compile_loss
    if compiled_loss is not None and any(self is tracker for tracker in compiled_loss.metrics):
        # Keras weighs the loss of one output by the batch size only where that is static.
        votes = (step.rows.static_total or 1) * step.rows.share
    elif sample_weight is None:
        votes = step.rows.share
    else:
        votes = weighted(tf.cast(sample_weight, self.dtype), step.rows.real)
    values = weighted(tf.cast(values, self.dtype), step.rows.real)
    return original(self, values, as_dtype(votes, self.dtype))


def _update_sum(
    original: Callable[..., Any], self: Any, values: Any, sample_weight: Any = None
) -> Any:
    step = _replica_step(values)
    if step is not None and not has_rows(values):
        is_sum = tf.executing_eagerly() or not values.dtype.is_floating
        kind = Kind.SUM if is_sum else step.kind(values)
        if kind is Kind.UNKNOWN and (value := step.recomputed(values)) is not None:
            values = value
        values = weighted(values, step.weight(kind))
    return original(self, values, sample_weight)


HOOKS = (
    Hook("trainers.trainer", "BaseTrainer.get_metrics_result", _all_results),
    Hook("trainers.compile_utils", "MetricsList.update_state", _update_compiled),
    Hook("metrics.reduction_metrics", "Mean.update_state", _update_mean),
    Hook("metrics.reduction_metrics", "Sum.update_state", _update_sum),
)
