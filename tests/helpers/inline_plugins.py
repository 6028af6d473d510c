"""Plugins that a test writes in a line or two, and a scripted batch to try them on."""

from dataclasses import replace

from trl_ext import Plugin
from trl_ext.testing import make_trainer

ROLLOUTS = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


class Ladder(Plugin):
    """Has a group of four sampled at the run's temperature, greedily, at 0.5 and at 2."""

    def shape_requests(self, requests):
        return [replace(request, temperature=own) for request, own in zip(requests, [None, 0, 0.5, 2], strict=True)]


def plugin(name="mine", **hooks):
    return type("Mine", (Plugin,), {"__module__": __name__, "name": name, **hooks})()


def trainer_with(*plugins, **settings):
    return make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=list(plugins), **settings)


def each_rollout(change):
    return lambda self, groups: [group.with_rollouts([change(r) for r in group.rollouts]) for group in groups]
