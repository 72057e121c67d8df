"""Which keys a query sees. Masks are worked out on the host, so that a device is never waited for."""

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]


def visibility(
    queries: Places,
    keys: Places,
    window: int | None = None,
    blocks: Places | None = None,
    ancestors: NDArray[np.bool_] | None = None,
) -> NDArray[np.bool_]:
    """[queries, keys], from each one's place in its text: causal, and never past the `window`.

    Places that share a value above 0 in `blocks` see each other in both directions. Where the last keys are the nodes
    of a tree, `ancestors` [queries, nodes] says which of them are seen.
    """
    visible = keys <= queries[:, None]
    if blocks is not None:
        own = blocks[queries, None]
        visible |= (own == blocks[keys]) & (own > 0)
    if ancestors is not None:
        visible[:, -ancestors.shape[1] :] = ancestors
    if window is not None:
        visible &= keys > queries[:, None] - window
    return visible


def block_around(blocks: Places, cut: int) -> tuple[int, int]:
    """The start and end of the two-way block that a cut before token `cut` would divide; else `cut` twice."""
    if not 0 < cut < len(blocks) or blocks[cut] <= 0 or blocks[cut] != blocks[cut - 1]:
        return cut, cut
    (members,) = (blocks == blocks[cut]).nonzero()
    return int(members[0]), int(members[-1]) + 1
