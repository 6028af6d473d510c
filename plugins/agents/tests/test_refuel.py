import dataclasses
from itertools import combinations

import pytest
import torch

from trl_ext import Rollout
from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    Recorder,
    Tally,
    call,
    make_tokens,
    make_trainer,
    relative_error,
    weight_update,
)
from trl_ext_agents.refuel import Refuel

DRAWN, BRANCHES = [[1, 2], [2], [1, 1, 0], []], [[3, 1, 1], [0, 1], [2, 2, 1, 0], [3]]
"""What each episode adds in its turns. A branch takes the turns of its drawn episode, and then those of its own."""


def episode(numbers):
    texts = []
    for i, n in enumerate(numbers):
        texts += [call("add", n=n), str(sum(numbers[: i + 1]))]
    return [*texts, "ok"]


def reward(numbers):
    return sum(sum(numbers[: i + 1]) == 3 for i in range(len(numbers)))


def added(row):
    return [entry["function"]["arguments"]["n"] for message in row.messages for entry in message.get("tool_calls", ())]


@pytest.mark.parametrize("rows_at_once", [4, 1])
def test_the_branching_turn_of_each_pair_is_regressed_on_the_gap_in_rewards(rows_at_once):
    def script(prompt, sample, visit):
        return episode((BRANCHES if visit else DRAWN)[sample])[::2]

    recorder = Recorder()
    settings = {"environment_factory": Tally, "reward_funcs": None, "max_completion_length": 128, "seed": 1}
    settings |= {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 4 // rows_at_once}
    settings |= {"num_iterations": 2, "max_steps": 2, "learning_rate": 1e-3}
    plugins = [{"refuel": {"eta": 2, "kl_coef": 0.1}}, recorder]
    update = weight_update(make_trainer(["q"], script, plugins=plugins, **settings))

    rows, pairs = recorder.trained[0][0].rollouts, []
    for drawn, first, second in zip(DRAWN, rows[::2], rows[1::2], strict=True):
        (turn,) = [i for i, span in enumerate(first.turns) if first.mask[span.start]]
        assert added(first) == drawn
        assert added(second)[:turn] == drawn[:turn]
        pairs.append((drawn, added(second), turn))
    assert {turn > 0 for *_, turn in pairs} == {False, True}
    assert any(reward(a) != reward(b) for a, b, turn in pairs if turn)

    policy, start = PlainPolicy(), PlainPolicy()

    def shift(numbers, turn):
        now, then = (model.turn_logps("q", episode(numbers))[turn].sum() for model in (policy, start))
        return now - then.detach()

    for _ in range(2):  # the reference is the sampling policy, so the KL term is 0
        squares = [(shift(a, turn) - shift(b, turn) - 2 * (reward(a) - reward(b))) ** 2 for a, b, turn in pairs]
        turns = [len(drawn) + 1 for drawn in DRAWN]
        policy.step(0.01 * sum(n * square for n, square in zip(turns, squares, strict=True)) / sum(turns))
    assert relative_error(update, policy.update) < 1e-4


def test_where_nothing_can_be_branched_it_takes_every_pair_of_a_group(caplog):
    texts, policy, start = ["yes", "no", "y", "nope"], PlainPolicy(), PlainPolicy()
    for _ in range(2):
        u = [(policy.logps("a", t) - start.logps("a", t).detach()).sum() - float(t[0] == "y") for t in texts]
        policy.step(0.1 * sum((a - b) ** 2 for a, b in combinations(u, 2)) / 6)
    trainer = make_trainer({"a": texts}, plugins=["refuel"], num_iterations=2, max_steps=2, learning_rate=0.01)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert "first turns only" in caplog.text


@pytest.mark.vectors("refuel")
def test_the_authors_loss(case, tensors):
    given, plugin = tensors(case["inputs"]), Refuel(**case["options"])
    scores, mask = given["scores"], given["mask"]
    rows = [Rollout((0,), (0,), reward=score, meta={"refuel_fork": i // 2}) for i, score in enumerate(scores.tolist())]
    tokens = dataclasses.replace(
        make_tokens(given["logps"].tolist()),
        **{name: given[name] for name in ("logps", "old_logps", "ref_logps", "mask")},
        advantages=scores[:, None].expand_as(mask),
        rollouts=tuple(rows),
    )
    plugin.start_update(dataclasses.replace(tokens, logps=tokens.logps.detach()), FakeRun(plugin))
    loss = plugin.objective(tokens).mean()
    loss.backward()
    for actual, name in ((loss, "loss"), (given["logps"].grad, "grad_logps")):
        expected = torch.tensor(case["outputs"][name], dtype=torch.float64)
        torch.testing.assert_close(actual.detach(), expected, rtol=1e-4, atol=1e-5)
