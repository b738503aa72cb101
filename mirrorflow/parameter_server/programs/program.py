"""A scheduled function, with its metrics left to the chief and its draws each worker's own."""

import logging
import weakref
from typing import Any

import tensorflow as tf

from mirrorflow._tf import function_edits as edits
from mirrorflow._tf import remote
from mirrorflow.parameter_server.programs import metric_split, metric_uses, transfers
from mirrorflow.parameter_server.programs.latest_call import LatestCall
from mirrorflow.parameter_server.programs.streams import Reseeder

#: A worker prepares each function anew, which for a longer one takes more than a call saves.
_MOST_OPS_TO_PREPARE_TWICE = 2000
_programs: "weakref.WeakKeyDictionary[Any, Program]" = weakref.WeakKeyDictionary()


def program_of(concrete: Any) -> "Program":
    if concrete not in _programs:
        _programs[concrete] = Program(concrete)
    return _programs[concrete]


def _is_on_server(tensor: Any) -> bool:
    is_handle = tf.is_tensor(tensor) and tensor.dtype == tf.resource
    return bool(is_handle and tf.DeviceSpec.from_string(tensor.device).job == "ps")


class Program:
    """It does not keep the function alive, so a call must bring that along."""

    def __init__(self, concrete: Any) -> None:
        self._body, self._library = edits.read(concrete)
        listed = (one for lister in metric_uses.listers for one in lister())
        known = {id(one.variable.handle): one for one in listed}
        captured = edits.captures(concrete, self._body).items()
        metrics = {name: known[id(tensor)] for name, tensor in captured if id(tensor) in known}
        #: None for a function that writes no metric.
        self.split = metric_split.split(self._body, self._library, metrics) if metrics else None
        self._pack = edits.packer(concrete)
        self.is_exclusive = self.split is not None and self.split.is_exclusive
        servers = {name: tensor.device for name, tensor in captured if _is_on_server(tensor)}
        traced = edits.traced_tensors(concrete, self._body)
        is_edited = transfers.economize(self._body, self._library, servers, traced)
        self._shared = edits.Edited(self._body.copy()) if is_edited or self.split else None
        if self.split is not None:
            self._chief = edits.Edited(self.split.chief)
            if self.is_exclusive:
                logging.getLogger("mirrorflow").warning(
                    "mirrorflow: A step runs on one worker at a time, to keep a metric exact. "
                    "Update it by `assign_add`, or outside the loop or branch that trains."
                )
        (trial := Reseeder(self._library, 0)).step(self._body.copy())
        self._has_seeds = bool(trial.count)
        #: The function without its results. A second one with seeds would repeat the draws.
        self._silent: edits.Edited | None = None
        is_short = len(self._body.nodes) <= _MOST_OPS_TO_PREPARE_TWICE
        if is_edited and is_short and self._body.results and not (self.split or self._has_seeds):
            self._silent = edits.Edited(edits.without_results(self._body))
        #: For each worker, its latest stream and the function for it.
        self._own: dict[int, tuple[int, edits.Edited]] = {}
        self._latest: dict[int, LatestCall] = {}

    def run(self, concrete: Any, args: Any, kwargs: Any, worker: int, stream: int) -> Any:
        """On the worker's device. With a `split`, the result is for `finish`."""
        if self._has_seeds and stream:
            function = self._reseeded(worker, stream)
        elif self._shared is not None:
            function = self._shared
        else:
            return concrete(*args, **kwargs)
        results = function.call_as(concrete, self._inputs(concrete, args, kwargs, worker))
        return self._pack(results) if self.split is None else results

    def run_unheard(self, concrete: Any, args: Any, kwargs: Any, worker: int, stream: int) -> None:
        """For a step whose results nobody holds. Freeing each would take a call to the worker."""
        if self._silent is None:
            self.run(concrete, args, kwargs, worker, stream)
        else:
            self._silent.call_as(concrete, self._inputs(concrete, args, kwargs, worker))

    def _inputs(self, concrete: Any, args: Any, kwargs: Any, worker: int) -> list[tf.Tensor]:
        latest = self._latest.setdefault(worker, LatestCall(tf.Tensor, tf.data.Iterator))
        if (tensors := latest.results(args, kwargs)) is None:
            tensors = edits.flat_arguments(concrete, args, kwargs)
            latest.note(args, kwargs, tensors)
        return [*tensors, *concrete.captured_inputs]

    def _reseeded(self, worker: int, stream: int) -> edits.Edited:
        if worker not in self._own or self._own[worker][0] != stream:
            body, reseeder = self._body.copy(), Reseeder(self._library, stream)
            reseeder.step(body)
            self._own[worker] = stream, edits.Edited(body, reseeder.new_functions)
        return self._own[worker][1]

    def finish(self, taken: list[tf.Tensor]) -> Any:
        """Updates the metrics, and returns the function's result."""
        assert self.split is not None
        with tf.device(remote.OWN_CPU):
            return remote.fetched(self._pack(self._chief(*self.split.handles, *taken)))
