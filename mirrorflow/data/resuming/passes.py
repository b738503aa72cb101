"""A run's passes over its dataset: where they stand, and whether a later run may go on there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import dataset_graph, dataset_parts
from mirrorflow.core.protocols import Workers
from mirrorflow.data import streams
from mirrorflow.data.resuming import identity
from mirrorflow.data.resuming.earlier_order import EarlierOrder
from mirrorflow.data.resuming.identity import Source
from mirrorflow.data.resuming.place import Batching, NotResumableError, Place
from mirrorflow.data.resuming.reading import HOST, Reading, source_of
from mirrorflow.data.resuming.replay import PURPOSE
from mirrorflow.data.resuming.tracked_pass import TrackedPass
from mirrorflow.data.samples import sample_of, samples_agree
from mirrorflow.data.sharding.fixed_order import CALLS_PYTHON, USED_UP

#: Reading fewer batches again is about as quick as restoring an iterator.
_FEWEST_SAVED = 200
_SEED_IT = "Give a seed to any shuffle, split or sample made in Python"


class OtherDataError(Exception):
    """The message names what differs from the earlier run's data."""


@dataclasses.dataclass
class _Current:
    """A pass that is open, or about to be. Its step number `step` starts at `place`."""

    number: int
    step: int
    place: Place
    #: What the earlier run has saved of this pass, until it is opened.
    saved: dict[str, Any] | None = None
    tracked: TrackedPass | None = None


class Passes:
    """A pass's order follows from the seed and its number. All workers make each call together.

    Args:
      earlier: the `state` of the run to go on with. Its seed and order are always taken.
      source: what to compare in place of the dataset's own content.
    """

    def __init__(
        self,
        dataset: Any,
        earlier: dict[str, Any],
        workers: Workers | None,
        source: Source | None = None,
    ) -> None:
        self._earlier, self._workers = earlier, workers
        self._order = EarlierOrder(earlier.get("rows"))
        self.reading = Reading(dataset, earlier["seed"], earlier["order"], self._order)
        source = self.source = source or Source.of(source_of(dataset))
        division, sharding = self.reading.division, self.reading.sharding
        self._batching = Batching(
            division, self.reading.shares_files, source.batch_size, [*source.other_sizes]
        )
        self._has_own_data = division.readers > 1 and not self.reading.shares_files
        self._summary = source.summary() | {"seeds": sharding.given_seeds}
        self._reordered: list[str] = []
        self._current: _Current | None = None
        #: A clause, if a pass could not be carried on from any place within it.
        self.obstacle = next((one for one in sharding.hazards if one in USED_UP.values()), None)
        if dataset_parts.reads_service(sharding.dataset):
            self.obstacle = USED_UP["DataServiceDataset"]

    def require_same_data(self) -> None:
        """Raises `OtherDataError`. Data of each worker's own is compared on equally many."""
        summaries, different = self._earlier.get("summaries", []), None
        if len(summaries) == self._owners() and (earlier := self._own_part(summaries)):
            different, reordered = identity.compare(earlier, self._summary, self.source)
            restored = list(self._order.restored)
            for name, shape in reordered:
                if shape in restored:
                    restored.remove(shape)
                else:
                    self._reordered.append(name)
            if earlier["seeds"] != self._summary["seeds"]:
                different = different or "seeds"
            if not different:  # What Python holds may have changed by being read.
                self._summary["held"] = earlier["held"]
        if different := self._of_any(different):
            raise OtherDataError(different)

    def resume(self, number: int, steps: int) -> int:
        """Returns how many of this run's steps the earlier run's `steps` of that pass make.

        Raises `NotResumableError`.
        """
        self._current = _Current(number, 0, Place(self._batching))
        if not steps:
            return 0
        if name := self._of_any(next(iter(self._reordered), None)):
            raise NotResumableError(
                f"its {name} have another order, which cannot be put back. {_SEED_IT}"
            )
        saved = self._earlier.get("pass")
        earlier = Place.decode(saved["place"]) if saved else self._place_in_version_1(steps)
        place = earlier.carried_over(self._batching)
        if (place.batches, place.left_by) != (earlier.batches, earlier.left_by) or (
            place.batching.batch_size != earlier.batching.batch_size
        ):
            if self._of_any(self.reading.sharding.hazards):
                raise NotResumableError(
                    "its batch size or number of workers has changed, and its order cannot be "
                    "repeated. Finish the epoch with the earlier ones"
                )
            saved = None
        if place.batching != earlier.batching:
            steps = place.batches // (place.batching.division.batches_per_step or 1)
        self._current = _Current(number, steps, place, saved)
        return steps

    def renumber(self, step: int) -> None:
        """Calls the step that `resume` found by another number."""
        assert self._current is not None
        self._current.step = step

    @property
    def has_other_length(self) -> bool:
        """Whether a pass may have other steps than in the earlier run."""
        own = self._encoded_batching()
        return bool(self._earlier.get("batching", own) != own)

    def changed_sizes(self) -> tuple[list[int], list[int]] | None:
        """The earlier run's batch sizes and this one's, if they differ."""
        earlier = self._earlier.get("batching")
        if (
            not earlier
            or (sizes := [earlier["batch_size"], *earlier["other_sizes"]]) == self._batching.sizes
        ):
            return None
        return [*filter(None, sizes)], [*filter(None, self._batching.sizes)]

    def dependence_on_workers(self) -> str | None:
        """Names the input, if another number of workers would get other global batches of it."""
        options = dataset_graph.options_of(self.reading.sharding.dataset)
        policy = options.experimental_distribute.auto_shard_policy.name
        if not self._batching.division.splits:
            return "a dataset function, which makes each replica's batches"
        return (
            f"a dataset with the `auto_shard_policy` {policy}"
            if policy in ("OFF", "FILE")
            else None
        )

    @property
    def finishes_shares(self) -> bool:
        """After `resume`: whether the pass is what other workers have left of their files."""
        return self._current is not None and self._current.place.left_by is not None

    def open(self, number: int) -> Any:
        """An iterator over the pass, or over what `resume` found to be left of it."""
        if self._current is None or self._current.number != number or self._current.tracked:
            self._current = _Current(number, 0, Place(self._batching))
        current = self._current
        state = current.saved and current.saved["reader"]
        iterator, current.tracked = self.reading.open(number, current.place, state, self._workers)
        return iterator

    def repeats_earlier_order(self, is_same: Callable[[Any, Any], bool]) -> bool:
        """After `open`: whether a batch that the earlier run used has come again, by its sample."""
        current = self._current
        assert current is not None
        earlier: Any = current.saved and self._own_part(current.saved["samples"])
        now: Any = earlier and self._sample(earlier[0])
        differs = now and not is_same(earlier[1], now[1])
        if differs and self.reading.sharding.hazards == [CALLS_PYTHON]:
            # Its input is pinned. If it gives yet another batch, it augments all of it.
            again = self.reading.element(current.number, current.place, earlier[0])
            differs = samples_agree(now[1], sample_of(again))
        return not self._of_any(differs)

    def last_batch(self) -> Any:
        """After `open`: an iterator that repeats a batch which was used, or None."""
        current = self._current
        assert current is not None
        tracked: Any = current.tracked
        with tf.device(HOST):
            element = tracked and tracked.element(self._last_used(current.place))
        if self._of_any(tracked and not element):
            return None

        def repeated() -> tf.data.Dataset:
            return streams.listed([element], tracked.layout).repeat()

        return self.reading.iterator(repeated, current.place)

    def state(self, number: int, steps: int) -> dict[str, Any]:
        """Plain data and tensors, after `steps` of that pass."""
        own, state = self.outline(number, steps)
        names = ["summary"] * self._has_own_data + ["sample"]
        told = self._of_readers({name: own.get(name) for name in names})
        return state([own | told[0], *told[1:]], is_needed=False)

    def outline(
        self, number: int, steps: int
    ) -> tuple[dict[str, Any], Callable[..., dict[str, Any]]]:
        """What this worker alone knows of `state`, and what makes that from all workers' parts.

        Neither needs a collective. The second may come later, and raises `NotResumableError`.
        """
        current, sharding = self._current, self.reading.sharding
        is_chief = self._workers is None or self._workers.rank == 0
        own: dict[str, Any] = {"rows": self._order.state} if is_chief else {}
        if is_chief or self._has_own_data:
            own["summary"] = self._summary
        place = None
        if current is not None and current.number == number:
            place = current.place.after(steps - current.step)
            own["sample"] = self._sample(self._last_used(place)) if sharding.hazards else None

        def state(told: Sequence[Mapping[str, Any]], is_needed: bool = True) -> dict[str, Any]:
            state = {
                "seed": self._earlier["seed"],
                "order": self._earlier["order"],
                "rows": None if self._has_own_data else told[0].get("rows"),
                "summaries": [one.get("summary") for one in told[: self._owners()]],
                "batching": self._encoded_batching(),
            }
            if current is None or place is None:
                return state
            if current.saved and steps == current.step:
                return state | {"pass": current.saved | {"place": place.encode()}}
            reader, is_alone = None, place.batching.division.readers == 1
            is_worthwhile = sharding.hazards or place.batches >= _FEWEST_SAVED
            if is_alone and is_worthwhile and not sharding.must_replay:
                if current.tracked and is_chief:
                    with tf.device(HOST):
                        must_be_new = bool(sharding.hazards)
                        reader = current.tracked.state(place.batches, must_be_new=must_be_new)
                elif is_needed and sharding.hazards and place.batches:
                    raise NotResumableError(
                        f"only the chief can save its place in the data, as {sharding.hazards[0]}"
                    )
            samples = [one["sample"] for one in told[: self._batching.division.readers]]
            return state | {"pass": {"place": place.encode(), "reader": reader, "samples": samples}}

        return own, state

    def _last_used(self, place: Place) -> int:
        tracked = self._current and self._current.tracked
        if place.batching.division.batches_per_step or not tracked:
            return place.batches - 1
        return tracked.a_used_number()

    def _sample(self, number: int) -> list[Any] | None:
        """A batch's number and hashes, where the order is not pinned."""
        tracked = self._current and self._current.tracked
        if not (tracked and self.reading.sharding.hazards):
            return None
        with tf.device(HOST):
            element = tracked.element(number)
            return [number, sample_of(element)] if element else None

    def _place_in_version_1(self, steps: int) -> Place:
        division = self._batching.division
        is_whole = division.splits and division.readers == 1
        among = None if is_whole else division.readers * division.replicas
        if self._earlier.get("divided_among", among) != among:
            raise NotResumableError(
                "each replica or worker had its own input, and their number has changed. Finish "
                "the epoch on the earlier number"
            )
        digest = identity.digest_of_version_1(self.reading.sharding)
        is_chief = self._workers is None or self._workers.rank == 0
        if self._of_any(is_chief and self._earlier.get("digest", digest) != digest):
            raise NotResumableError(
                f"its data has other rows, another order or other seeds. {_SEED_IT}"
            )
        return Place(self._batching).after(steps)

    def _encoded_batching(self) -> dict[str, Any]:
        encoded: dict[str, Any] = Place(self._batching).encode()["batching"]
        return encoded

    def _owners(self) -> int:
        return self._batching.division.readers if self._has_own_data else 1

    def _of_readers(self, value: Any) -> list[Any]:
        """From each worker that reads, or else from this one."""
        workers = self._workers if self._batching.division.readers > 1 else None
        return [value] if workers is None else workers.share(PURPOSE, value)

    def _own_part(self, values: list[Any]) -> Any:
        """Of what `_of_readers` returned on the chief. None if this worker has no part."""
        rank = self._workers.rank if self._workers else 0
        return values[rank] if rank < len(values) else None

    def _of_any(self, finding: Any) -> Any:
        """The first worker's that is true."""
        own = finding or None
        return next(
            filter(None, self._workers.share(PURPOSE, own) if self._workers else [own]), None
        )
