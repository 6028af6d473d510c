"""The short runs on which the conformance checks are made, and the rewards that they use."""

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.pipeline.hooks_discovery import PluginSpec
from trl_ext.prompts import question_of
from trl_ext.testing.agents import tool_calling_model, tool_calling_tokenizer
from trl_ext.testing.training import build_with_reference, make_trainer

STEP_COUNTS = {"gradient_accumulation_steps", "steps_per_generation"}
ROWS = [
    {"prompt": "q" * (i % 3 + 1) + str(i), "answer": "y", "solution": f"y{i}", "difficulty": i // 2} for i in range(6)
]
SETTINGS = {
    "max_completion_length": 4,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "num_iterations": 2,
    "max_steps": 10,
    "learning_rate": 0.02,
}


class EvenTotalEnvironment:
    """The environment of the short runs. The state is a total, and each call that makes it even earns a half."""

    padding = ""
    """Ends each result."""

    def reset(self, **row: Any) -> None:
        self.turn_state, self.reward_so_far = 0, 0.0

    def add(self, n: int) -> str:
        """Add to the total.

        Args:
            n: What to add.
        """
        self.turn_state += n
        self.reward_so_far += 0.5 * (self.turn_state % 2 == 0)
        return f"{self.turn_state}{self.padding}"


def episode_settings() -> dict[str, Any]:
    """The settings under which the model samples episodes of up to three turns, far within the length limit."""
    policy = {"model": build_with_reference(tool_calling_model), "processing_class": tool_calling_tokenizer()}
    limits = {"max_tool_calling_iterations": 2, "max_completion_length": 400}
    clipping = {"max_grad_norm": 1.0}  # one large step would undo the model's habit of ending its turns
    return policy | limits | clipping | {"environment_factory": EvenTotalEnvironment}


def make_short_run(
    plugins: Sequence[PluginSpec], prompts: Any = None, ranks: int = 1, episodes: bool = False, **settings: Any
) -> Any:
    """The trainer that the checks use."""
    settings = SETTINGS | {"reward_funcs": mixed} | (episode_settings() if episodes else {}) | settings
    for key in settings.keys() & STEP_COUNTS:
        settings[key], odd = divmod(settings[key], ranks)
        if odd:
            raise UsageError(f"two ranks cannot share an odd {key}.")
    if "model" in settings:
        settings["model"] = copy.deepcopy(settings["model"])
    return make_trainer(ROWS if prompts is None else prompts, plugins=copy.deepcopy(list(plugins)), **settings)


def reward_settings(*reward_funcs: Any, correct_threshold: float = 1.0) -> dict[str, Any]:
    """The settings that put these rewards in the place of any others."""
    others = {"reward_weights": None, "correctness_reward": None, "correct_threshold": correct_threshold}
    return {"reward_funcs": list(reward_funcs)} | others


def mixed(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: Any, **_: Any) -> list[float]:
    """One prompt is always solved, one never, one only at first, and the others a third of the time."""
    in_six = {"q0": 6, "qqq2": 0 if trainer_state.global_step else 6, "q3": 0}
    pairs = zip(map(question_of, prompts), _texts(completions), strict=True)
    return [float(text[:1] == "y" or zlib.crc32(text.encode()) % 6 < in_six.get(asked, 2)) for asked, text in pairs]


def hard(completions: Sequence[Any], **_: Any) -> list[float]:
    """Only the dataset's solutions are right."""
    return [float(text in {row["solution"] for row in ROWS}) for text in _texts(completions)]


def graded(low: float, high: float, completions: Sequence[Any], **_: Any) -> list[float]:
    """A judge's scores, spread evenly over that range. What starts with the answer gets the highest."""
    shares = [1.0 if text[:1] == "y" else zlib.crc32(text.encode()) % 10 / 9 for text in _texts(completions)]
    return [low + (high - low) * share for share in shares]


def _texts(completions: Sequence[Any]) -> list[str]:
    return [c if isinstance(c, str) else "".join(map(_written, c)) for c in completions]


def _written(message: Mapping[str, Any]) -> str:
    """What the policy wrote in a message, with the arguments of its calls. A tool's result counts for nothing."""
    if message["role"] != "assistant":
        return ""
    calls = [str(entry["function"]["arguments"]) for entry in message.get("tool_calls") or ()]
    return "".join([message.get("content") or "", *calls])
