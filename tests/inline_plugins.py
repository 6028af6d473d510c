"""Plugins that a test writes in a line or two, and a scripted batch to try them on."""

from trl_ext import Plugin
from trl_ext.testing import make_trainer

ROLLOUTS = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


def plugin(name="mine", **hooks):
    return type("Mine", (Plugin,), {"__module__": __name__, "name": name, **hooks})()


def trainer_with(*plugins, **settings):
    return make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=list(plugins), **settings)


def each_rollout(change):
    return lambda self, groups: [group.with_rollouts([change(r) for r in group.rollouts]) for group in groups]
