"""Thinning a product of test parameters. `pytest --every-combination` runs all of it."""

from itertools import combinations


def redundant(cases):
    """The places in `cases`, which are tuples, of those that can go while each two values still meet in some case."""
    pairs = [set(combinations(enumerate(case), 2)) for case in cases]
    unmet, left = set().union(*pairs), set(range(len(cases)))
    while unmet:
        best = max(sorted(left), key=lambda place: len(pairs[place] & unmet))
        unmet -= pairs[best]
        left.remove(best)
    return left


def thinned(items):
    """Without the redundant cases of the tests that are marked `pairwise`."""
    marked = {}
    for item in items:
        if item.get_closest_marker("pairwise"):
            marked.setdefault((item.path, item.originalname), []).append(item)
    dropped = set()
    for own in marked.values():
        cases = [tuple(map(repr, item.callspec.params.values())) for item in own]
        dropped.update(own[place] for place in redundant(cases))
    return [item for item in items if item not in dropped]
