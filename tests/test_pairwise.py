from itertools import combinations, product

from tests.support.pairwise import redundant


def test_every_two_values_still_meet_in_a_quarter_of_the_cases():
    cases = list(product("abc", range(4), "xyz", (True, False)))
    dropped = redundant(cases)
    kept = [case for place, case in enumerate(cases) if place not in dropped]
    assert len(kept) <= len(cases) / 4
    for one, other in combinations(range(4), 2):
        assert {(case[one], case[other]) for case in kept} == {(case[one], case[other]) for case in cases}
