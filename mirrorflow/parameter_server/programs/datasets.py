"""Makes a dataset's iterator on a worker, with the draws of one stream."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf import function_edits as edits
from mirrorflow._tf import remote
from mirrorflow._tf.dataset_graph import parse_constant
from mirrorflow._tf.dataset_nodes import Body, Function
from mirrorflow.parameter_server.programs.streams import Reseeder, is_seeded_draw

#: The bytes above which a constant is data, of which no stream needs a copy of its own.
_SMALL = 1024


def _is_data(node: nodes.Node) -> bool:
    return bool(node.op == "Const" and node.attr["value"].ByteSize() > _SMALL)


class FromFunction:
    """Of a function that returns a dataset."""

    def __init__(self, dataset_fn: Callable[[], Any]) -> None:
        def make() -> Any:
            dataset = dataset_fn()
            if not isinstance(dataset, tf.data.Dataset):
                raise TypeError(
                    f"Expected a `tf.data.Dataset` from `dataset_fn`, received "
                    f"{type(dataset).__name__}. Return the dataset, not an iterator."
                )
            return iter(dataset)

        self.function = tf.function(make).get_concrete_function()
        self._body, self._library = edits.read(self.function)
        self._data: list[tf.Tensor] = []
        # A seeded op draws the same on all workers only in the first call of a function.
        draws = any(map(is_seeded_draw, self._body.nodes.values()))
        self._has_seeds = bool(self._reseeded(0)[1].count) or draws
        # Every task is sent each new function, but only one its arguments.
        for node in filter(_is_data, [*self._body.nodes.values()] * self._has_seeds):
            name = f"mirrorflow_data_{len(self._data)}"
            self._body.function.signature.input_arg.add(name=name, type=node.attr["dtype"].type)
            self._body.function.attr.pop("_input_shapes", None)
            with tf.device(remote.OWN_CPU):
                self._data.append(parse_constant(node))
            edits.redirect(self._body, {f"{node.name}:output:0": name})
            edits.blank(node)

    def _reseeded(self, stream: int) -> tuple[Body, Reseeder]:
        body, reseeder = self._body.copy(), Reseeder(self._library, stream)
        last = [node for node in body.nodes.values() if node.op == "MakeIterator"][-1]
        reseeder.dataset(body, last.input[0])
        return body, reseeder

    def make(self, stream: int) -> Any:
        if not (self._has_seeds and stream):
            return self.function()
        body, reseeder = self._reseeded(stream)
        arguments = [*self.function.captured_inputs, *self._data]
        return edits.packer(self.function)(edits.Edited(body, reseeder.new_functions)(*arguments))


class FromGraph:
    """Of an eager dataset, which cannot travel as a tensor."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset  # The runtime knows its functions for as long as it lasts.
        graph = tf.compat.v1.GraphDef.FromString(remote.serialized(dataset))
        data = [node for node in graph.node if _is_data(node)]
        self._data = tf.compat.v1.GraphDef(node=data, versions=graph.versions).SerializeToString()
        self._body = Body(Function(node_def=[node for node in graph.node if not _is_data(node)]))
        self._library = {f.signature.name: Body(f).copy().function for f in graph.library.function}
        self._result = next(
            node.input[0] for node in self._body.nodes.values() if node.op == "_Retval"
        )
        for node in [*self._body.nodes.values()]:
            if nodes.is_dataset(node) and {"seed", "seed_generator"} <= nodes.slots(node).keys():
                # The original's generator is the chief's, and stands in the place of the seeds.
                nodes.set_input(node, "seed_generator", self._body.add("DummySeedGenerator"))
        Reseeder(self._library, 0).dataset(self._body.copy(), self._result)  # It may refuse.
        spec = dataset.element_spec
        make = tf.function(lambda text: iter(remote.deserialized(text, spec)), autograph=False)
        self.function = make.get_concrete_function(tf.TensorSpec([], tf.string))

    def make(self, stream: int) -> Any:
        body, reseeder = self._body.copy(), Reseeder(self._library, stream)
        if stream:
            reseeder.dataset(body, self._result)
        graph = tf.compat.v1.GraphDef(node=body.function.node_def)
        for node in graph.node:  # A graph has no names for outputs, and ours are all the first.
            node.input[:] = [
                nodes.name_in(one) if one.count(":") > 1 else one for one in node.input
            ]
        graph.library.function.extend([*self._library.values(), *reseeder.new_functions])
        registered = edits.register(reseeder.new_functions)
        with tf.device(remote.OWN_CPU):  # Two messages in a row are read as their union.
            text = tf.constant(self._data + graph.SerializeToString())
        iterator = self.function(text)
        del registered  # The dataset has its own copies by now.
        return iterator
