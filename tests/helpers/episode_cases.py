"""Small runs with tools, an environment and images, and each episode written out for a plain formula."""

from trl_ext import Plugin
from trl_ext.testing import PlainPolicy, Tally, call, make_trainer, tiny_image


def double(n: int) -> int:
    """Double a number.

    Args:
        n: The number.
    """
    return 2 * n


def add(n):
    return call("add", n=n)


def doubled(n):
    return [call("double", n=n), str(2 * n)]


class Nothing(Plugin):
    """Changes nothing."""


# For each question: its episodes, as a turn, its result, the next turn and so on; and their rewards.
# The second question's are shorter, so that on two ranks one has finished while the other plays on.
WITH_TOOLS = {
    "q1": (
        [[*doubled(1), "yes"], [*doubled(2), *doubled(70), "no"], ["yo"], [*doubled(3), *doubled(4), *doubled(5), "n"]],
        [1, 0, 1, 0],
    ),
    "quest2": ([["no"], [*doubled(9), "yes"], ["nay"], ["n"]], [0, 1, 0, 0]),
}
WITH_ENVIRONMENT = {
    "q1": (
        [[add(1), "1", add(2), "3", "ok"], [add(3), "3", add(0), "3", "a"], [add(2), "2", "b"], ["c"]],
        [1, 2, 0, 0],
    ),
    "quest2": ([[add(3), "3", "ok"], ["no"], ["nay"], [add(4), "4", "x"]], [1, 0, 0, 0]),
}
WITH_IMAGES = {
    "q1": ([["yes"], ["no"], ["nope"], ["y"]], [1, 0, 0, 1]),
    "quest2": ([["no"], ["yes!"], ["n"], ["nay"]], [0, 1, 0, 0]),
}
CASES = {"tools": WITH_TOOLS, "environment": WITH_ENVIRONMENT, "images": WITH_IMAGES, "images and tools": WITH_TOOLS}


def script_of(kind):
    return {question: [texts[::2] for texts in episodes] for question, (episodes, _) in CASES[kind].items()}


def trainer_for(kind, script=None, **settings):
    rows = [{"prompt": question} for question in CASES[kind]]
    if "images" in kind:
        rows = [row | {"image": tiny_image(i)} for i, row in enumerate(rows)]
    if "tools" in kind:
        settings = {"tools": [double]} | settings
    if kind == "environment":
        settings = {"environment_factory": Tally, "reward_funcs": None} | settings
    script = None if isinstance(settings.get("model"), str) else script or script_of(kind)  # not yet loaded
    return make_trainer(rows, script, **({"max_completion_length": 128} | settings))


def rloo_update(kind):
    """One step on −Σ A · log p over the policy's tokens, divided by their number, with A = r − the others' mean."""
    policy, loss, tokens = PlainPolicy(trainer_for(kind).model), 0, 0
    for i, (question, (episodes, rewards)) in enumerate(CASES[kind].items()):
        for texts, reward in zip(episodes, rewards, strict=True):
            advantage = reward - (sum(rewards) - reward) / 3
            for logps in policy.turn_logps(question, texts, tiny_image(i) if "images" in kind else None):
                loss, tokens = loss - advantage * logps.sum(), tokens + len(logps)
    policy.step(loss / tokens)
    return policy.update
