"""Each worker traces and plans a step for itself. These make sure that they run one program."""

import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow.core.protocols import Workers
from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.partition import report
from mirrorflow.partition.graph.nodes import Graph, Node
from mirrorflow.partition.program import Program
from mirrorflow.variables.sync import checksums

_PURPOSE = "the plan of a new step"


def take_chiefs_values(workers: Workers, variables: Sequence[tf.Variable]) -> None:
    """For variables made outside the scope, such as Keras's global seed, or an op's generator."""
    if variables:
        values = workers.broadcast(_PURPOSE, [variable.read_value() for variable in variables])
        for variable, value in zip(variables, values, strict=True) if workers.rank else ():
            variable.assign(value)
        workers.shared_state.adopt(variables)


def refuse_own_input(graph: Graph) -> None:
    """An Optional cannot be sent, so each worker would read its own iterator."""
    for node in graph.walk():
        if node.op == "IteratorGetNextAsOptional" and node.inputs[0].captured is not None:
            raise NotImplementedError(
                f"Expected `next(iterator)` in a step on several workers, received "
                f"{report.described(node)}, which could give each worker other data. Use `next`, "
                "or zip that dataset with the input."
            )


def require_same_plan(workers: Workers, program: Program) -> None:
    outline = [*_vocabularies(program.plan.graph)]
    outline += [(line + _settings_of(node), node) for line, node in report.outline(program)]
    lines = [line for line, _ in outline]
    digests = workers.share(_PURPOSE, hashlib.sha256("\n".join(lines).encode()).hexdigest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    everyones = workers.share(_PURPOSE, lines if workers.rank in (0, other) else None)
    pairs = itertools.zip_longest(everyones[0], everyones[other])
    first = next(index for index, (chiefs, others) in enumerate(pairs) if chiefs != others)
    line, node = outline[first] if first < len(outline) else ("nothing more", None)
    found = workers.share(_PURPOSE, line + (f", at {report.described(node)}" if node else ""))
    raise ReplicaMismatchError(
        f"Expected the same step on every worker, but the first difference is {found[0]} on worker "
        f"0, and {found[other]} on worker {other}. Give all the same model, constants, "
        "vocabularies, data for `adapt` and summary writers, and keep the worker's number out of "
        "the step."
    )


def _vocabularies(graph: Graph) -> Iterator[tuple[str, Node | None]]:
    seen = set()
    for node in graph.walk():
        handle = node.inputs[0].captured if node.op == "LookupTableFindV2" else None
        if handle is not None and id(handle) not in seen:
            seen.add(id(handle))
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=node.inputs[1].dtype, Tvalues=node.outputs[0].dtype
            )
            checksum = checksums.of_table(keys, values)
            yield f"a lookup table's vocabulary of {len(keys)}, with checksum {checksum}", node


def _settings_of(node: Node | None) -> str:
    """Numbers that an op holds itself, such as the bins of `Bucketize`, and its lists of words."""
    if node is None:
        return ""
    attributes = [value for _, value in sorted(node.attributes.items())]
    found: list[Any] = [[*one.list.f] or [one.f] for one in attributes if one.f or one.list.f]
    if not node.has_effect:
        texts = [value.literal() for value in node.inputs if value.dtype == tf.string]
        found += [text.tolist() for text in texts if text is not None and text.ndim]
    text = f", set to checksum {zlib.crc32(repr(found).encode()):x}" if found else ""
    return text + " under XLA" * node.compiled  # It rounds in its own way.
