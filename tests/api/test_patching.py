"""Patches of one object."""

import pytest

from trl_ext.utils.patching import patch_attributes, record_results


class Thing:
    def __init__(self):
        self.size = 1

    @property
    def double(self):
        return 2 * self.size

    def grow(self):
        self.size += 1
        return self.size


def test_a_patch_is_undone_after_an_error():
    thing = Thing()
    with pytest.raises(KeyError, match="7"), patch_attributes(thing, size=5, grow=lambda: 2):
        raise KeyError(thing.size + thing.grow())
    assert vars(thing) == {"size": 1}


@pytest.mark.parametrize(("name", "cause"), [("sise", "no such attribute"), ("double", "a property")])
def test_a_patch_that_would_do_nothing_is_an_error(name, cause):
    thing = Thing()
    with pytest.raises(AttributeError, match=cause), patch_attributes(thing, size=5, **{name: 0}):
        pass
    assert vars(thing) == {"size": 1}


def test_a_recorded_method_still_works():
    thing = Thing()
    with record_results(thing, "grow") as results:
        assert [thing.grow(), thing.grow()] == results == [2, 3]
