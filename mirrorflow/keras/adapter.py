"""Every change that mirrorflow makes to Keras. `docs/architecture.md` explains each."""

import keras

from mirrorflow.core import adapters
from mirrorflow.keras import adapted, features, hooks, internals, optimizer_state
from mirrorflow.keras.fit import callbacks, compilation, inputs, on_gpus, trainer, writers
from mirrorflow.keras.in_run import layer_state, normalization, optimizers, seeds, thread_state
from mirrorflow.keras.internals import Internal
from mirrorflow.keras.resume import saved_state
from mirrorflow.keras.servers import metric_state, server_steps, server_variables
from mirrorflow.parameter_server.programs import metric_uses

_OF_FIT = (*trainer.HOOKS, *inputs.HOOKS, *callbacks.HOOKS, *writers.HOOKS)
_OF_ADAPT = adapted.hooks_in("keras.src")
_OF_SERVERS = (*server_variables.HOOKS, *server_steps.HOOKS, *metric_state.HOOKS)
#: Without one of these, a program is slower or needs more memory, and has the same results.
OPTIONAL = (*compilation.HOOKS, *on_gpus.HOOKS, optimizer_state.SAVING_HOOK)
#: Those of the optimizers and of the global seed generator act only while one is being made.
FOR_FIT = (*_OF_FIT, *OPTIONAL, *optimizer_state.HOOKS, *seeds.HOOKS)
HOOKS = (
    *FOR_FIT,
    *_OF_ADAPT,
    *optimizers.HOOKS,
    *layer_state.HOOKS,
    *normalization.HOOKS,
    *_OF_SERVERS,
)


def _hooks(*paths: str) -> list[hooks.Hook]:
    return [{hook.path: hook for hook in HOOKS}[path] for path in paths]


def _methods(module: str, kind: str, *names: str) -> list[Internal]:
    return [Internal(module, f"{kind}.{name}") for name in names]


_ALL_LAYERS = Internal("layers.layer", "Layer._flatten_layers")
_BASE_OPTIMIZER = "optimizers.base_optimizer", "BaseOptimizer"
#: The hooks of each feature, and the private functions that it calls or overrides.
NEEDS: features.Needs = {
    features.FIT: [
        *_OF_FIT,
        _ALL_LAYERS,
        internals.concat,
        internals.TFDatasetAdapter,
    ],
    features.OPTIMIZERS: [
        *optimizer_state.HOOKS,
        *_methods(*_BASE_OPTIMIZER, "_overwrite_variable_with_gradient"),
        Internal("backend.tensorflow.optimizer", "TFOptimizer._var_key"),
        Internal("backend.tensorflow.ops.core", "Variable._initialize"),
        internals.in_stateless_scope,
    ],
    features.GLOBAL_SEED: [*seeds.HOOKS, internals.thread_settings],
    features.ADAPT: [*_OF_ADAPT],
    features.OPTIMIZERS_IN_RUN: [
        *optimizers.HOOKS,
        *_hooks("TFOptimizer._backend_update_step"),
        *_methods(*_BASE_OPTIMIZER, "_use_weight_decay", "_backend_reset_gradient_accumulators"),
    ],
    features.LAYERS_IN_RUN: [
        *layer_state.HOOKS,
        internals.in_stateless_scope,
        internals.thread_settings,
    ],
    features.BATCH_NORMALIZATION_IN_RUN: [*normalization.HOOKS],
    features.SEEDS_IN_RUN: [*_hooks("SeedGenerator.next")],
    features.SERVERS: [
        *_OF_SERVERS,
        *_methods(*_BASE_OPTIMIZER, "_get_variable_index"),
        internals.compute_fans,
        internals.in_stateless_scope,
    ],
    features.RESUME_FIT: [
        *_hooks("Trainer.fit", "TFEpochIterator.__init__", "CallbackList.on_train_begin"),
        *_hooks("CallbackList.on_train_batch_end", "TFEpochIterator._get_iterator"),
        *_hooks("BaseTrainer._get_metrics_result_or_logs"),
        Internal("trainers.epoch_iterator", "EpochIterator._enumerate_iterator"),
        Internal("callbacks.callback_list", "CallbackList._flush_futures"),
        internals.ArrayDataAdapter,
        internals.MonitorCallback,
        internals.PyDatasetAdapter,
        internals.convert_to_sliceable,
    ],
    features.RESUME_OBJECTS: [
        _ALL_LAYERS,
        internals.global_seed_generator,
        internals.thread_settings,
    ],
}


def install() -> None:
    if keras.backend.backend() != "tensorflow":
        return
    hooks.attach(HOOKS)
    features.refuse_incomplete(NEEDS)
    if features.LAYERS_IN_RUN not in features.refused:
        adapters.state_carriers.append(lambda: layer_state.of_one_replica)
        adapters.resume_callbacks.append(layer_state.put_back)
    if internals.thread_settings.exists():
        adapters.state_carriers.append(thread_state.carry)
    metric_uses.listers.append(metric_state.variables)
    adapters.variable_listers.append(saved_state.variables_of)
    if features.RESUME_OBJECTS not in features.refused:
        adapters.random_states["keras"] = saved_state.global_seed, saved_state.set_global_seed
