"""How hooks are declared and called."""

import re

import pytest

from tests.helpers.inline_plugins import each_rollout, plugin, trainer_with
from trl_ext import UsageError, hookimpl
from trl_ext.testing import relative_error, weight_update


def doubling():
    return each_rollout(lambda row: row.replace(advantage=2 * row.advantage))


def keyword_only(self, *, groups):
    return doubling()(self, groups)


def with_defaults(self, groups=(), run=None):
    assert run is not None
    return doubling()(self, groups)


@pytest.mark.parametrize(
    "methods",
    [
        {"shape_advantages": hookimpl(doubling())},
        {"twice": hookimpl(specname="shape_advantages")(doubling())},
        {"shape_advantages": doubling(), "of_a_later_release": hookimpl(optionalhook=True)(lambda self, new: 1 / 0)},
        {"shape_advantages": keyword_only},
        {"shape_advantages": with_defaults},
    ],
    ids=["hookimpl", "specname", "optionalhook", "keyword-only", "defaults"],
)
def test_every_way_to_write_a_hook_reaches_the_gradient(methods):
    plain = weight_update(trainer_with())
    assert relative_error(weight_update(trainer_with(plugin(**methods))), 2 * plain) < 1e-4


@pytest.mark.parametrize("option", ["tryfirst", "trylast", "wrapper", "hookwrapper"])
def test_pluggys_ordering_is_refused(option):
    with pytest.raises(UsageError, match=f"{option}=True.*recipe order"):
        trainer_with(plugin(shape_advantages=hookimpl(**{option: True})(doubling())))


def test_two_methods_for_one_hook_are_refused():
    with pytest.raises(UsageError, match="both implement shape_advantages"):
        trainer_with(plugin(shape_advantages=doubling(), twice=hookimpl(specname="shape_advantages")(doubling())))


@pytest.mark.parametrize("traced", [True, False])
def test_the_trace_lists_the_calls_in_order(monkeypatch, capsys, traced):
    monkeypatch.setenv("TRL_EXT_TRACE", str(int(traced)))
    trainer_with(plugin("b", shape_advantages=doubling()), plugin("a", shape_advantages=doubling())).train()
    calls = re.findall(r"rank 0, batch 1: (\S+) took [\d.]+ ms", capsys.readouterr().err)
    assert calls == (["b.shape_advantages", "a.shape_advantages"] if traced else [])
