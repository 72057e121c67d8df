"""Finding a sequence, running or finished, whose keys and values a new prompt can start from.

A token is labelled by what the decoder is given for it: a checksum of its embedding, and its position. So whatever
made that embedding (an image, a distortion, a dropper), only truly equal input is ever shared. Chained hashes of
blocks of labels find the candidates, and the labels then say exactly how far one matches.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from mmdecode.core.checksum import row_checksums
from mmdecode.core.prompt import EmbeddedPrompt
from mmdecode.runner.interface import ModelRunner, SeqId
from mmdecode.runner.masks import block_around

BLOCK = 16  # tokens per hash, and the fewest that are worth sharing
_CANDIDATES = 8  # compared per block; they all share it, so they differ by less than one

Labels = NDArray[np.int64]  # [T, columns]: the two-way block, the checksum, then the positions


def label(prompt: EmbeddedPrompt) -> Labels:
    checksums = row_checksums(prompt.embeds)
    if prompt.additions is not None:
        checksums = checksums + 3 * row_checksums(prompt.additions)
    return torch.column_stack([prompt.layout.blocks, checksums.cpu(), prompt.layout.positions]).numpy()


def _block_hashes(labels: Labels, salt: int) -> Iterator[bytes]:
    chain = repr((salt, labels.shape[1])).encode()
    for stop in range(BLOCK, len(labels) + 1, BLOCK):
        chain = hashlib.blake2b(chain + labels[stop - BLOCK : stop].tobytes(), digest_size=16).digest()
        yield chain


@dataclass(eq=False)
class CachedPrefix:
    labels: Labels
    salt: int  # whatever else its keys depend on
    shareable: int  # tokens that no intervention has touched
    taps: Collection[int]  # layers whose states it holds
    tapped: int  # for this many tokens
    seq: SeqId = -1
    computed: int = 0  # tokens so far
    repeated: int = 0  # tokens that another prompt has had too, or is likely to: those up to the last image
    nbytes: int = 0  # once it is the cache's own
    hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hashes = list(_block_hashes(self.labels[: self.shareable], self.salt))

    def offers(self, other: CachedPrefix, most: int) -> int:
        """How many of the other's first `most` tokens this one has, or will have."""
        if not set(other.taps) <= set(self.taps):
            return 0
        length = min(most, self.shareable, other.shareable, self.tapped if other.taps else most)
        (differing,) = (self.labels[:length] != other.labels[:length]).any(1).nonzero()
        length = int(differing[0]) if len(differing) else length
        return min(block_around(own.labels[:, 0], length)[0] for own in (self, other))


class PrefixCache:
    """Running sequences are only listed. Finished ones are the cache's own, and leave by least recent use."""

    def __init__(self, runner: ModelRunner, limit: int, entries: int) -> None:
        self.runner = runner
        self.limit = limit
        self.entries = entries
        self.nbytes = 0
        self._by_hash: defaultdict[bytes, dict[CachedPrefix, None]] = defaultdict(dict)
        self._kept: dict[CachedPrefix, None] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def start(self, new: CachedPrefix) -> bool:
        """Give a prompt its sequence, forked from the best match. False if it should wait for that to be computed."""
        offers = self._offers(new, len(new.labels) - 1)  # the last token is computed for its logits
        source = max(offers, key=lambda own: min(offers[own], own.computed), default=None)
        ready = 0 if source is None else min(offers[source], source.computed)
        shared = max(offers.values(), default=0)
        if shared >= ready + BLOCK:
            return False
        if source is None or ready < BLOCK:
            new.seq = self.runner.create()
        else:
            new.seq = self.runner.fork(source.seq, ready, capacity=len(new.labels))
            new.computed = ready
            new.repeated = max(new.repeated, shared)  # questions that begin alike are likely to be followed by more
            source.repeated = max(source.repeated, ready)
            self._touch(source)
        self._list(new)
        return True

    def forget(self, prefix: CachedPrefix) -> None:
        """Take a sequence off the list, before it is freed."""
        for block in prefix.hashes:
            self._by_hash[block].pop(prefix, None)
            if not self._by_hash[block]:
                del self._by_hash[block]

    def keep(self, prefix: CachedPrefix) -> None:
        """Copy the shareable tokens of a sequence that is about to be freed, unless they are kept already."""
        length = prefix.shareable
        offers = self._offers(prefix, length, among=self._kept)
        if length < BLOCK or length * self.runner.runtime.token_bytes > self.limit or length in offers.values():
            return
        prefix.seq = self.runner.fork(prefix.seq, length)
        prefix.computed = length
        prefix.nbytes = self.runner.used_bytes(prefix.seq)
        self.nbytes += prefix.nbytes
        self._kept[prefix] = None
        self._list(prefix)
        for earlier in [own for own, offered in offers.items() if offered == own.shareable]:
            self._evict(earlier)  # such as the last turn of a conversation
        while self.nbytes > self.limit or len(self._kept) > self.entries:
            self._evict(next(iter(self._kept)))

    def clear(self) -> None:
        for prefix in list(self._kept):
            self._evict(prefix)

    def _offers(
        self, new: CachedPrefix, most: int, among: Collection[CachedPrefix] | None = None
    ) -> dict[CachedPrefix, int]:
        """How many tokens the likeliest candidates offer, those that share most blocks first."""
        offers: dict[CachedPrefix, int] = {}
        for blocks, block in reversed(list(enumerate(new.hashes, 1))):
            candidates = (own for own in self._by_hash.get(block, ()) if among is None or own in among)
            for candidate in islice(candidates, _CANDIDATES):
                if candidate not in offers:
                    offers[candidate] = candidate.offers(new, most)
            if max(offers.values(), default=0) > blocks * BLOCK:
                break
        return offers

    def _list(self, prefix: CachedPrefix) -> None:
        for block in prefix.hashes:
            self._by_hash[block][prefix] = None

    def _touch(self, prefix: CachedPrefix) -> None:
        if prefix in self._kept:
            self._kept[prefix] = self._kept.pop(prefix)

    def _evict(self, prefix: CachedPrefix) -> None:
        self.forget(prefix)
        del self._kept[prefix]
        self.nbytes -= prefix.nbytes
        self.runner.free(prefix.seq)
