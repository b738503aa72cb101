"""Starts each collective with an exchange of small headers, which say what each worker means to do.

So workers that disagree get an error instead of each other's data. Small values travel in the
header. It may hold a request instead, which the others serve before they try again.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrorflow._tf import call_stacks
from mirrorflow._tf.call_stacks import Stack
from mirrorflow.collectives.workers import mismatch, wire
from mirrorflow.collectives.workers.call_sites import Site, site_of
from mirrorflow.collectives.workers.mismatch import Account
from mirrorflow.collectives.workers.stamps import StampsDifferError
from mirrorflow.collectives.workers.swaps import Sites, SwapCheck
from mirrorflow.collectives.workers.turns import Call, Turns
from mirrorflow.transports.protocol import Array, Patience

_HEADER_WORDS = 128
#: A header starts with digests of the call and of its stack, its stamp, and the words' number.
_FIELDS = 4
ROOM = _HEADER_WORDS - _FIELDS
_LONGEST_DETAIL = 1000
#: Takes the place of a digest.
_REQUEST = 0
NOTHING: Array = np.zeros(0, np.int64)


class Headers:
    """`serve` gets the words of each worker that has a request, by its rank."""

    def __init__(self, turns: Turns, serve: Callable[[dict[int, Array], Patience], object]) -> None:
        self._turns, self._serve = turns, serve
        self.transport, self.size = turns.transport, turns.transport.size
        self._swaps = SwapCheck()

    def ask(self, words: Array, patience: Patience) -> dict[int, Array]:
        """Sends a request, and returns those of all workers."""
        return _requests_in(self._turns.exchange_headers(_header(_REQUEST, 0, 0, words), patience))

    def meet(
        self, call: Call, outline: str, own: Array, patience: Patience, root: int | None = None
    ) -> Sequence[Array]:
        """Checks that all make this call, and returns each one's words, or only the root's."""
        digest = _digest(call.purpose, outline)
        stack = call.stack()
        header = _header(digest, call_stacks.digest_of(stack), call.stamp, own)
        while True:
            headers = self._turns.exchange_headers(header, patience)
            digests, stacks, stamps, lengths = headers[:, :_FIELDS].T.tolist()
            if _REQUEST not in digests:
                break
            self._serve(_requests_in(headers), patience)
        if digests.count(digest) < self.size:
            raise mismatch.error_for(self._accounts(call, outline, patience))
        if stamps.count(call.stamp) < self.size:
            raise StampsDifferError
        if any(stacks):
            exchange = functools.partial(self._sites, stack, patience)
            self._swaps.check(call.kind, outline, tuple(stacks), exchange)
        longest = max(lengths)
        if longest <= ROOM:
            return list(headers[:, _FIELDS:])
        if root is None:
            return list(self.transport.gather(wire.padded(own, longest), patience))
        return [self.transport.broadcast(wire.padded(own, longest), root, patience)] * self.size

    def _sites(self, stack: Stack, patience: Patience) -> list[Sites]:
        own = to_json([*map(site_of, stack)])
        told = self.meet(Call("a comparison of stacks"), "", own, patience)
        return [tuple(map(Site.from_json, from_json(words))) for words in told]

    def _accounts(self, call: Call, outline: str, patience: Patience) -> list[Account]:
        detail = call.detail[:_LONGEST_DETAIL]
        own = Account(call.purpose, detail, outline, call.remedy, call.line)
        told = self.meet(Call("an error"), "", to_json(own), patience)
        return [Account(*from_json(words)) for words in told]


@functools.lru_cache(maxsize=1024)
def _digest(purpose: str, outline: str) -> int:
    """Never 0."""
    text = f"{purpose}\n{outline}"
    hashed = hashlib.blake2b(text.encode(errors="replace"), digest_size=wire.WORD)
    return int.from_bytes(hashed.digest(), "little", signed=True) | 1


def _header(digest: int, stack: int, stamp: int, words: Array) -> Array:
    header = np.zeros(_HEADER_WORDS, np.int64)
    header[:_FIELDS] = digest, stack, stamp, len(words)
    if len(words) <= ROOM:
        header[_FIELDS : _FIELDS + len(words)] = words
    return header


def _requests_in(headers: Array) -> dict[int, Array]:
    return {rank: header[_FIELDS:] for rank, header in enumerate(headers) if header[0] == _REQUEST}


def to_json(value: Any) -> Array:
    """Filled up with zeros, as a header is. JSON holds none."""
    text = json.dumps(value).encode()
    return np.frombuffer(text + bytes(-len(text) % wire.WORD), np.int64)


def from_json(words: Array) -> Any:
    return json.loads(words.tobytes().partition(b"\0")[0].decode())
