"""The key/value cache: pools of sequences of about one length, with each sequence contiguous in a lane of its own.

A sequence starts in a pool by itself. When it is first decoded it joins others of its size, so that one attention
call serves them all, and a long prompt widens no short one's lane.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby

from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.prompt import Layout
from mmdecode.runner.interface import SeqId
from mmdecode.runner.stores import LastingStores

ALIGN = 16  # slots; kernels read keys and masks in whole vectors
LEAST_ROOM = 32  # free slots after a lane is made or grown
_FORESEEN = 512  # generated tokens that count towards the size a sequence is expected to reach
_RESERVED = 256  # the longest answer that is given its whole room before it starts
_SPREAD = 1.5  # a pool takes sequences whose expected size is within this factor of its own
_STATIC_ROOM = 128  # for a draft and its padding


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def first_room(prompt: int, limit: int) -> int:
    """Free slots after a prompt. An answer that cannot be much longer than it gets all at once, and never a copy."""
    return max(LEAST_ROOM, limit + ALIGN) if limit <= min(2 * prompt, _RESERVED) else LEAST_ROOM


@dataclass(eq=False)
class Pool:
    """One group of neighbouring layers, for some sequences. Lanes stay packed at the front."""

    layers: range
    store: Tensor  # [layers, keys and values, lanes, kv heads, capacity, head size]
    used: int = 1  # lanes
    size_class: int | None = None  # the size that its sequences are expected to reach; `None` until one is decoded
    moves: list[tuple[int, int, int]] = field(default_factory=list)  # copies still to make: lane, from, to

    @property
    def lanes(self) -> int:
        return self.store.shape[2]

    @property
    def capacity(self) -> int:
        return self.store.shape[4]

    def flush(self) -> None:
        """Close the gaps that dropped nodes left, in all lanes with one copy."""
        if self.moves:
            lanes, sources, targets = send(self.moves, self.store.device).unbind(1)
            self.store[:, :, lanes, :, targets] = self.store[:, :, lanes, :, sources]
            self.moves = []


@dataclass(eq=False)
class CacheSlot:
    """Where a sequence has one layer group: neighbouring layers that agree on its length and its positions."""

    pool: Pool
    lane: int
    dropped: int  # prompt tokens that these layers do not hold

    @property
    def store(self) -> Tensor:
        """[layers, keys and values, kv heads, capacity, head size]."""
        return self.pool.store[:, :, self.lane]


@dataclass(eq=False)
class CachedSequence:
    length: int = 0  # settled tokens, dropped ones included
    nodes: int = 0  # cached tree nodes after those
    prompt_tokens: int = 0
    room: int = 0  # the most tokens that are to follow the prompt
    slots: list[CacheSlot] = field(default_factory=list)  # in the order of their layers
    layouts: list[Layout] = field(default_factory=list)  # per layer, of the prompt's entries
    states: dict[int, Tensor] = field(default_factory=dict)  # [prompt tokens so far, d] for tapped layers
    condition: Tensor | None = None  # the prompt's

    def entries(self, slot: CacheSlot) -> int:
        return self.length + self.nodes - slot.dropped

    def slot(self, layer: int) -> CacheSlot:
        return next(slot for slot in self.slots if layer in slot.pool.layers)


Member = tuple[CachedSequence, CacheSlot]


class KVCache:
    """With lasting `stores` it is static: a layer group has one pool, whose lanes and capacity are powers of two.

    Without `gathers`, every sequence keeps a pool to itself, and is not copied when others come or go.
    """

    def __init__(self, stores: LastingStores | None = None, gathers: bool = True) -> None:
        self.stores = stores
        self.static = stores is not None
        self.gathers = gathers
        self.sequences: dict[SeqId, CachedSequence] = {}
        self.pools: list[Pool] = []
        self._ids = count()

    @property
    def nbytes(self) -> int:
        return sum(pool.store.nbytes for pool in self.pools)

    def create(self, sequence: CachedSequence | None = None) -> SeqId:
        seq = next(self._ids)
        self.sequences[seq] = sequence or CachedSequence()
        return seq

    # Prefill

    def store(self, sequence: CachedSequence, entries: list[Tensor], coming: int) -> None:
        """Take in a first pass's `entries` [2, kv heads, T, size] per layer, and turn them into views of the cache.

        `coming` tokens of the prompt are still to be computed.
        """

        def kind(layer: int) -> object:
            return entries[layer].shape, entries[layer].device, sequence.layouts[layer].next_position

        for _, run in groupby(range(len(entries)), kind):
            layers = list(run)
            like, length = entries[layers[0]], entries[layers[0]].shape[2]
            capacity = length + coming + first_room(length + coming, sequence.room)
            pool = self._new_pool(range(layers[0], layers[-1] + 1), like, capacity)
            sequence.slots.append(CacheSlot(pool, 0, sequence.length - length))
            for index, layer in enumerate(layers):
                entries[layer] = pool.store[index, :, 0, :, :length].copy_(entries[layer])

    def reserve(self, sequence: CachedSequence, length: int) -> None:
        """Make room for a prompt of this length."""
        for slot in sequence.slots:
            if length > slot.pool.capacity:
                self._isolate(sequence, slot, length + LEAST_ROOM)

    def append(self, sequence: CachedSequence, layer: int, entry: Tensor) -> Tensor:
        """Write a later pass's `entry` after the settled tokens. Returns a view of them all."""
        slot = sequence.slot(layer)
        held = slot.store[layer - slot.pool.layers.start, :, :, : sequence.length + entry.shape[2]]
        held[:, :, sequence.length :] = entry
        return held

    # Decoding

    def prepare(self, new_nodes: Mapping[SeqId, int]) -> None:
        """Put these sequences into shared pools that have room for their new nodes."""
        members = [
            (sequence, slot, sequence.entries(slot) + nodes)
            for sequence, nodes in ((self.sequences[seq], nodes) for seq, nodes in new_nodes.items())
            for slot in sequence.slots
        ]
        for pool in self.pools:
            pool.flush()
        for sequence, slot, needed in members:
            if self._has_outgrown(slot.pool, needed):
                self._isolate(sequence, slot, self._capacity(sequence, slot, needed))

        joining: defaultdict[Pool, list[Member]] = defaultdict(list)
        capacities: defaultdict[Pool, int] = defaultdict(int)  # for pools that may have to grow
        for sequence, slot, needed in members:
            pool = self._home(sequence, slot, needed) if slot.pool.size_class is None else slot.pool
            if pool is not slot.pool:
                joining[pool].append((sequence, slot))
            if needed > pool.capacity or (self.static and pool is not slot.pool):
                capacities[pool] = max(capacities[pool], self._capacity(sequence, slot, needed))
        for pool in [pool for pool in self.pools if pool.size_class is not None]:
            self._fit(pool, joining[pool], capacities[pool])

    def keep(self, seq: SeqId, nodes: Sequence[int], settle: int) -> None:
        sequence = self.sequences[seq]
        moved = [(node, place) for place, node in enumerate(nodes) if node != place]
        for slot in sequence.slots if moved else ():
            if any(lane == slot.lane for lane, _, _ in slot.pool.moves):
                slot.pool.flush()
            start = sequence.length - slot.dropped
            slot.pool.moves += [(slot.lane, start + source, start + target) for source, target in moved]
        sequence.length += settle
        sequence.nodes = len(nodes) - settle

    def fork(self, seq: SeqId, length: int, capacity: int) -> SeqId:
        source = self.sequences[seq]
        if length > source.length or any(slot.dropped for slot in source.slots):
            raise ValueError("Only settled tokens can be forked, and only if no layer has dropped any.")
        states = {layer: values[:length] for layer, values in source.states.items()}
        fork = replace(source, length=length, nodes=0, slots=[], states=states)
        for slot in source.slots:
            slot.pool.flush()
            pool = self._new_pool(slot.pool.layers, slot.store[0], capacity + LEAST_ROOM if capacity else length)
            pool.store[:, :, 0, :, :length] = slot.store[:, :, :, :length]
            fork.slots.append(CacheSlot(pool, 0, 0))
        return self.create(fork)

    def free(self, seq: SeqId) -> None:
        for slot in self.sequences.pop(seq).slots:
            self._vacate(slot.pool, slot.lane)

    def trim(self) -> None:
        """Shrink the shared pools to what they hold."""
        for pool in self.pools:
            if pool.size_class is not None:
                members = list(self._members(pool))
                needed = aligned(max(sequence.entries(slot) for sequence, slot in members) + LEAST_ROOM)
                lanes, capacity = (bucket(pool.used), pool.capacity) if self.static else (pool.used, needed)
                if lanes < pool.lanes or capacity < pool.capacity:
                    self._rebuild(pool, members, lanes, min(capacity, pool.capacity))
        if self.stores is not None:
            self.stores.release()

    # Pools

    def _members(self, pool: Pool) -> Iterator[Member]:
        return (
            (sequence, slot) for sequence in self.sequences.values() for slot in sequence.slots if slot.pool is pool
        )

    def _new_pool(self, layers: range, like: Tensor, capacity: int) -> Pool:
        """For one sequence. `like` is [2, kv heads, any, head size]."""
        # Zeros, because a masked slot still enters the product with weight 0, and 0 * NaN is NaN.
        self.pools.append(
            Pool(layers, like.new_zeros(len(layers), 2, 1, like.shape[1], aligned(capacity), like.shape[3]))
        )
        return self.pools[-1]

    def _has_outgrown(self, pool: Pool, needed: int) -> bool:
        """Whether a long answer would widen its neighbours' lanes too much."""
        return not self.static and pool.size_class is not None and needed > 2 * pool.size_class + LEAST_ROOM

    def _capacity(self, sequence: CachedSequence, slot: CacheSlot, needed: int) -> int:
        """Growing copies a pool, so the room grows with the answer; but not past the answer's limit."""
        prompt = sequence.prompt_tokens - slot.dropped
        if self.static:  # attention reads the whole lane, so a generous limit must not set its width
            return max(needed, prompt + min(sequence.room, _FORESEEN)) + _STATIC_ROOM
        room = min(3 * (needed - prompt), max(_FORESEEN, needed // 4))
        return needed + max(LEAST_ROOM, min(room, prompt + sequence.room + ALIGN - needed))

    def _home(self, sequence: CachedSequence, slot: CacheSlot, needed: int) -> Pool:
        """The shared pool for a sequence that has none. If no pool suits it, its own becomes one."""
        own = slot.pool
        size = max(needed, sequence.prompt_tokens - slot.dropped + min(sequence.room, _FORESEEN))
        for pool in self.pools if self.gathers else ():
            if pool.size_class is not None and pool.layers == own.layers:
                alike = max(size, pool.size_class) <= _SPREAD * min(size, pool.size_class) + LEAST_ROOM
                if alike or self.static:
                    return pool
        own.size_class = size
        if self.static:
            self._rebuild(own, [(sequence, slot)], 1, bucket(self._capacity(sequence, slot, needed)))
        return own

    def _fit(self, pool: Pool, joining: Sequence[Member], capacity: int) -> None:
        """Take in sequences, and grow or shrink the pool if need be."""
        used = pool.used + len(joining)
        sparse = not self.static and 4 * used <= pool.lanes
        if used > pool.lanes or capacity > pool.capacity or sparse:
            capacity = aligned(max(capacity, pool.capacity))
            shape = (bucket(max(used, pool.lanes)), bucket(capacity)) if self.static else (used, capacity)
            self._rebuild(pool, [*self._members(pool), *joining], *shape)
            return
        for sequence, slot in joining:
            pool.store[:, :, pool.used].zero_()
            self._move(sequence, slot, pool, pool.store, pool.used)
            pool.used += 1

    def _rebuild(self, pool: Pool, members: Sequence[Member], lanes: int, capacity: int) -> None:
        pool.flush()
        layers, _, _, kv_heads, _, head_size = pool.store.shape
        shape, old = (layers, 2, lanes, kv_heads, capacity, head_size), pool.store
        store = old.new_zeros(shape) if self.stores is None else self.stores.borrow(pool, old, shape)
        for lane, (sequence, slot) in enumerate(members):
            self._move(sequence, slot, pool, store, lane)
        pool.store = store
        pool.used = len(members)
        self._give_back(old)

    def _give_back(self, store: Tensor) -> None:
        if self.stores is not None:
            self.stores.give_back(store)

    def _move(self, sequence: CachedSequence, slot: CacheSlot, pool: Pool, store: Tensor, lane: int) -> None:
        """Copy a sequence to a lane of `store`, which is or is about to be that of `pool`."""
        entries = sequence.entries(slot)
        store[:, :, lane, :, :entries] = slot.store[:, :, :, :entries]
        old_pool, old_lane = slot.pool, slot.lane
        slot.pool, slot.lane = pool, lane
        if old_pool is not pool:
            self._vacate(old_pool, old_lane)

    def _isolate(self, sequence: CachedSequence, slot: CacheSlot, capacity: int) -> None:
        """Move a sequence to a pool by itself."""
        slot.pool.flush()
        pool = self._new_pool(slot.pool.layers, slot.store[0], capacity)
        self._move(sequence, slot, pool, pool.store, 0)

    def _vacate(self, pool: Pool, lane: int) -> None:
        """The last lane fills the gap."""
        pool.used -= 1
        if not pool.used:
            self.pools.remove(pool)
            self._give_back(pool.store)
            return
        pool.flush()
        for _, slot in self._members(pool):
            if slot.lane == pool.used:
                pool.store[:, :, lane] = slot.store
                slot.lane = lane
