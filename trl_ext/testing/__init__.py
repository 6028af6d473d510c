"""Tools for testing a plugin through the real trainer, on a CPU and without a download."""

from trl_ext.testing.agents import Tally, call
from trl_ext.testing.builders import FakeRun, make_episodes, make_group, make_tokens
from trl_ext.testing.conformance import check_plugin
from trl_ext.testing.models import scripted, tiny_model, tiny_tokenizer
from trl_ext.testing.pairs import check_pair
from trl_ext.testing.plain import PlainPolicy, standardise
from trl_ext.testing.training import Recorder, make_trainer, relative_error, weight_update, weights
from trl_ext.testing.vision import tiny_image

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
