"""Many rules' `when` in one evaluation."""

import pytest

from gpu_watchdog.rules.expressions import Sieve


def test_exactly_those_that_are_true_pass():
    sieve = Sieve([f"code == {number} || code == 100 // a comment" for number in range(25)], "xid.logged")
    for code, expected in ((0, [0]), (24, [24]), (25, []), (100, list(range(25)))):
        assert list(sieve.passing({"code": code})) == expected


@pytest.mark.parametrize("odd", ['labels.rack == "r1"', "labels.pool", "(" * 30 + "code > 1" + ")" * 30])
def test_all_pass_if_one_fails_or_is_no_flag_or_they_do_not_fit_together(odd):
    assert list(Sieve(["code == 1", odd], "xid.logged").passing({"code": 0, "labels": {"pool": "a"}})) == [0, 1]
