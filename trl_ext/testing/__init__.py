"""Tools for testing a plugin with the real trainer, on a CPU and without downloading anything."""

from trl_ext.testing.advisories import check_pair
from trl_ext.testing.agents import Tally, call, tiny_image
from trl_ext.testing.builders import FakeRun, PlainPolicy, make_episodes, make_group, make_tokens, standardise
from trl_ext.testing.conformance import check_plugin
from trl_ext.testing.models import scripted, tiny_model, tiny_tokenizer
from trl_ext.testing.training import Recorder, make_trainer, relative_error, weight_update, weights

__all__ = [
    "FakeRun",
    "PlainPolicy",
    "Recorder",
    "Tally",
    "call",
    "check_pair",
    "check_plugin",
    "make_episodes",
    "make_group",
    "make_tokens",
    "make_trainer",
    "relative_error",
    "scripted",
    "standardise",
    "tiny_image",
    "tiny_model",
    "tiny_tokenizer",
    "weight_update",
    "weights",
]
