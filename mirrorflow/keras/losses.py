"""Gives every loss in a Keras step the value and gradient of the global batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses.loss import apply_mask
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.trainers.trainer import BaseTrainer

from mirrorflow._tf import graphs
from mirrorflow._tf.autograph import unconverted
from mirrorflow.core.options import ReduceOp
from mirrorflow.keras import differences, layer_state, row_wise
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.step import Step, as_dtype, weighted, with_weighted_gradient
from mirrorflow.keras.terms import Kind


def _shared_step() -> Step | None:
    """The step, if the running code has only this replica's rows and can reach the others."""
    return Step.current() if others() is not None else None


def _call(
    original: Callable[..., Any], self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    step = _shared_step()
    if step is None:
        return original(self, y_true, y_pred, sample_weight)
    # An unreduced loss is left for the caller to reduce, unless `compute_loss` asked for it.
    if self.reduction not in (None, "none") or getattr(step.model._compile_loss, "built", False):
        step.has_keras_loss = True
    if graphs.is_compiling():
        differences.warn_once(differences.COMPILED_LOSS)
        with step.alone(sees_all_rows=False):
            loss = original(self, y_true, y_pred, sample_weight)
        weight = step.weight(Kind.SUM if self.reduction == "sum" else Kind.MEAN)
        return loss if loss.shape.rank else with_weighted_gradient(loss, loss, weight)
    if _is_per_example(step, self, y_true, y_pred):
        return original(self, y_true, y_pred, sample_weight)
    arguments = step.gathered((y_true, y_pred, sample_weight))
    with step.alone(sees_all_rows=True):
        return _own_part(step, original(self, *arguments))


def _is_per_example(step: Step, loss: Any, y_true: Any, y_pred: Any) -> bool:
    is_wrapper = type(loss).call is LossFunctionWrapper.call
    if is_wrapper and row_wise.is_stock(loss.fn, loss._fn_kwargs, y_pred):
        return True

    def values(*arguments: Any) -> Any:
        cast = keras.tree.map_structure(lambda tensor: tf.cast(tensor, loss.dtype), arguments)
        return loss.call(*cast)

    with step.alone(sees_all_rows=False):
        return row_wise.is_row_wise(loss, values, y_true, y_pred)


def _own_part(step: Step, loss: tf.Tensor) -> tf.Tensor:
    """Of a loss that every replica has computed on all rows."""
    if loss.shape.rank:
        return step.rows.own(loss)
    return step.global_value(loss, loss, step.rows.share)


def _reduce(
    original: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Weighs each replica's mean of per-example losses by its part of the denominator."""
    loss = original(values, sample_weight, mask, reduction, dtype)
    step = _shared_step()
    if step is None or reduction in (None, "none"):
        return loss
    if loss.shape.rank:  # Keras leaves an empty vector as it is.
        loss = tf.reduce_sum(loss)
    if reduction == "sum":
        return step.total(loss, step.rows.real)
    with graphs.unrecorded():
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights = tf.cast(sample_weight, tf.float64)
            if weights.shape.rank == 0 and mask is None:  # One divisor for any number of rows.
                count = None
            else:
                count = tf.reduce_sum(apply_mask(weights, mask, "float64", reduction))
        elif mask is not None:
            count = tf.math.count_nonzero(mask, dtype=tf.float64)
        else:
            count = tf.cast(tf.size(values, tf.int64), tf.float64)
        if count is not None:
            count *= as_dtype(step.rows.real, count.dtype)
            own = tf.stack([count, weighted(tf.cast(loss, count.dtype), count)])
            counts, total = tf.unstack(step.peers.reduce(ReduceOp.SUM, [own])[0])
            value = tf.cast(tf.math.divide_no_nan(total, counts), loss.dtype)
            weight = tf.math.divide_no_nan(count, counts)
    if count is None:
        return step.total(loss, step.rows.real)
    return step.global_value(value, loss, weight)


def _unscaled(original: Callable[..., Any], value: Any) -> Any:
    """Keras's factor of 1/N is right only for equal shares, so our steps weigh by themselves."""
    return original(value) if Step.current() is None else value


def _added_loss(original: Callable[..., Any], self: Any, loss: Any) -> Any:
    """A regularizer, or a term that a layer gave to `add_loss`."""
    term = original(self, loss)
    step = Step.current()
    if step is None:
        return term
    step.has_keras_loss = True
    if any(loss is prepared for prepared in step.prepared_losses):
        return term
    kind = _kind_of_added(step, loss, term)
    if kind is Kind.UNKNOWN:
        if loss.shape.rank == 0 and (value := step.recomputed(loss)) is not None:
            return value
        if layer_state.was_added(loss):
            differences.warn_once(differences.ADDED_LOSS)
    if others() is None:  # The caller multiplies its result by this replica's share.
        undo = step.undo_share(term.dtype)
        if kind is Kind.GLOBAL:
            return with_weighted_gradient(term, term, undo)
        return term * undo if kind is Kind.SUM else term
    if kind is Kind.GLOBAL:
        return term
    if kind is Kind.FIXED or graphs.is_compiling():
        return step.global_value(term, term, step.weight(kind))
    return step.total(term, step.weight(kind))


def _kind_of_added(step: Step, loss: Any, term: tf.Tensor) -> Kind:
    kind = step.kind(loss if tf.executing_eagerly() else term)
    if kind is not Kind.UNKNOWN:
        return kind
    if tf.executing_eagerly() and loss.shape.rank and loss.shape[0] == (step.rows.known or 1):
        return Kind.SUM
    return kind


def _prepared(step: Step, loss: tf.Tensor) -> tf.Tensor:
    """An added loss for a model's own `compute_loss`, which may add up `self.losses` by hand."""
    if not (step.terms.is_traced(loss) and loss.dtype.is_floating):
        return loss
    if loss.shape.rank == 0:
        prepared = step.for_all_rows(loss)
    else:
        is_sum = step.kind(tf.reduce_sum(loss)) is Kind.SUM
        prepared = loss * step.undo_share(loss.dtype) if is_sum else loss
    if prepared is not loss:
        step.prepared_losses.append(prepared)
    return prepared


def custom_compute_loss(original: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a model's own `compute_loss`, which may do anything, on the global batch."""

    @unconverted
    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        step = _shared_step()
        if step is None:
            return original(*args, **kwargs)
        step.has_keras_loss = True
        gathers = not (layer_state.kept_tensors() or graphs.is_compiling())
        if gathers:
            args, kwargs = step.gathered((args, kwargs))
        elif graphs.is_compiling():
            differences.warn_once(differences.COMPILED_LOSS)
        else:
            differences.warn_once(differences.KEPT_TENSORS)
        added = layer_state.losses_replaced(lambda loss: _prepared(step, loss))
        with added, step.alone(sees_all_rows=gathers):
            result = original(*args, **kwargs)

        def combined(loss: Any) -> Any:
            if not (isinstance(loss, tf.Tensor) and loss.dtype.is_floating):
                return loss
            if loss.shape.rank:
                return step.rows.own(loss) if gathers else loss
            if graphs.is_compiling():
                return with_weighted_gradient(loss, loss, step.rows.share)
            return step.total(loss, step.rows.share)

        return keras.tree.map_structure(combined, result)

    return compute_loss


def has_custom_compute_loss(model: Any) -> bool:
    return getattr(model.compute_loss, "__func__", None) is not BaseTrainer.compute_loss


HOOKS = (
    Hook("losses.loss", "Loss.__call__", _call),
    Hook("losses.loss", "reduce_weighted_values", _reduce),
    Hook("losses.loss", "scale_loss_for_distribution", _unscaled),
    Hook("losses.loss", "unscale_loss_for_distribution", _unscaled),
    Hook("backend.tensorflow.trainer", "Trainer._aggregate_additional_loss", _added_loss),
)
