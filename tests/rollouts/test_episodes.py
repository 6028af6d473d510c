"""Turns, their rewards and states, and the services that play episodes."""

import dataclasses
import itertools

import pytest
import torch

from tests.helpers.episode_cases import WITH_ENVIRONMENT, Nothing, add, doubled, trainer_for
from tests.helpers.inline_plugins import each_rollout, plugin
from tests.helpers.rollout_funcs import EPISODES, caller, decode, encode, memory, with_rollout_func
from trl_ext import Needs, Request, UsageError, prompts
from trl_ext.api.episodes import encode_solution_turns
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    Tally,
    make_episodes,
    make_trainer,
    relative_error,
    standardise,
    weight_update,
)
from trl_ext.testing.training import run_on_two_ranks


def drawn(kind, **settings):
    recorder = Recorder()
    trainer_for(kind, plugins=[recorder], **settings).train()
    return recorder.drawn[0]


def in_end_step(action, build=trainer_for, *arguments, **settings):
    """What `action(drawn, run)` gives after the first batch."""
    results = []
    mine = plugin(end_step=lambda self, drawn, run: results.append(action(drawn, run)))
    build(*arguments, plugins=[mine], **settings).train()
    return results[0]


def texts(row):
    return [decode(row.completion_ids[turn.start : turn.end]).removesuffix("<eos>") for turn in row.turns]


# What a row knows of its turns


def test_by_default_the_reward_falls_on_the_last_turn_and_a_state_is_what_came_before():
    row = drawn("tools")[0].rollouts[0]
    assert texts(row) == [doubled(1)[0], "yes"]
    assert [(turn.reward, decode(turn.state)) for turn in row.turns] == [(0, "u:q1<eos>a:"), (1, "t:2<eos>a:")]
    assert [message["role"] for message in row.messages] == ["assistant", "tool", "assistant"]
    assert row.messages[0]["tool_calls"][0]["function"] == {"name": "double", "arguments": {"n": 1}}
    assert row.length == sum(row.mask) == len(doubled(1)[0]) + len("yes") + 2
    assert row.replace(reward=7.0).turns[-1].reward == 7


def test_an_environment_gives_each_turn_a_reward_and_a_state():
    rows = drawn("environment")[0].rollouts
    assert [[turn.reward for turn in row.turns] for row in rows] == [[0, 1, 0], [1, 1, 0], [0, 0], [0]]
    assert [[turn.state for turn in row.turns] for row in rows] == [[0, 1, 3], [0, 3, 3], [0, 2], [0]]


def test_a_state_is_copied_as_its_turn_begins_and_what_get_reward_adds_falls_on_the_last():
    class Trail(Tally):
        def reset(self, **row):
            self.turn_state, self.reward_so_far = [], 0

        def add(self, n: int) -> int:
            """Add.

            Args:
                n: What.
            """
            self.turn_state.append(n)
            return n

        def get_reward(self):
            self.reward_so_far += 5
            return self.reward_so_far

    row = drawn("environment", environment_factory=Trail)[0].rollouts[0]
    assert [(turn.state, turn.reward) for turn in row.turns] == [((), 0), ((1,), 0), ((1, 2), 5)]


@pytest.mark.parametrize(("name", "value"), [("turn_state", object()), ("reward_so_far", "high")])
def test_an_attribute_that_cannot_serve_is_named(name, value):
    odd = type("Odd", (), {"reset": lambda self, **_: setattr(self, name, value), "get_reward": lambda self: 0})
    with pytest.raises(UsageError, match=f"environment Odd, {name} is"):
        drawn("environment", environment_factory=odd)


def test_no_edit_puts_a_tools_result_into_the_mask():
    (row,) = make_episodes([[0, 1]]).rollouts
    own = (True, True, False, True, True)
    assert row.mask == row.replace(mask=[True] * 5).mask == own
    assert row.replace(completion_ids=row.completion_ids[:4], text="").mask == own[:4]
    assert row.replace(completion_ids=(9, 9, 9, 9), text="").episode is None
    assert row.replace(mask=[False] * 5).turns == row.turns
    assert row.per_token([2, 3]) == (2, 2, 0, 3, 3)
    assert row.replace(advantage=(2, 2, 100, 3, 3)).mean_advantage == 2.5
    assert not row.replace(advantage=(0, 0, 100, 0, 0)).has_advantage
    with pytest.raises(ValueError, match="1 values for 2 turns"):
        row.per_token([1])


def test_log_probs_are_those_of_each_turn_and_0_on_results():
    (row,), (result,) = in_end_step(
        lambda d, run: (d[0].rollouts[:1], run.logprobs(d[0].rollouts[:1])), trainer_for, "tools"
    )
    expected = torch.cat(PlainPolicy().turn_logps("q1", [*doubled(1), "yes"])).tolist()
    assert row.own(result.logps) == pytest.approx(expected, abs=1e-4)
    assert sum(result.logps) == sum(row.own(result.logps))
    assert sum(result.entropy) == sum(row.own(result.entropy))


def test_an_estimate_may_be_for_each_turn():
    def by_turn(self, groups):
        return [[row.per_token([turn.reward - 0.25 for turn in row.turns]) for row in g.rollouts] for g in groups]

    policy, terms = PlainPolicy(), []
    for question, (episodes, _) in WITH_ENVIRONMENT.items():
        for episode in episodes:
            results = [*episode[1::2], None]
            turns = zip(policy.turn_logps(question, episode), results, strict=True)
            terms += [((result == "3") - 0.25) * logps for logps, result in turns]
    policy.step(-torch.cat(terms).mean())
    trainer = trainer_for("environment", plugins=[plugin(estimate_advantages=by_turn)])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


# Playing episodes for plugins


class Seeded(Tally):
    """Each reset shows another number, as an environment does that owns its tasks."""

    numbers = itertools.count(100)

    def reset(self, **row):
        super().reset()
        self.row = row
        return f" #{next(self.numbers)}"


def test_a_guided_episode_is_scored_in_the_environment_and_moves_under_its_own_first_observation():
    seen = []

    def spy(prompts, environments, **_):
        seen[:] = [
            (prompt[-1]["content"], own.row["prompt"][-1]["content"])
            for prompt, own in zip(prompts, environments, strict=True)
        ]
        return [0.0] * len(prompts)

    def retry(drawn, run):
        (group,) = run.sample(drawn[:1], 2, [prompts.with_question(drawn[0].prompt, "hint q1")])
        return [(row, row.under(drawn[0].rollouts[0])) for row in group.rollouts]

    pairs = in_end_step(retry, trainer_for, "environment", environment_factory=Seeded, reward_funcs=spy)
    assert [row.reward for row, _ in pairs] == [1, 1]
    for (row, moved), (scored_under, reset_with) in zip(pairs, seen, strict=True):
        number = decode(row.prompt_ids).removeprefix("u:hint q1 #").removesuffix("<eos>a:")
        assert decode(moved.prompt_ids) == f"u:q1 #{number}<eos>a:"
        assert (scored_under, reset_with) == (f"q1 #{number}", "q1")
        assert (moved.reward, moved.mask, moved.origin) == (row.reward, row.mask, "mine")


def branches(**settings):
    """The first draw follows one script, and all later ones another."""

    def script(prompt, sample, visit):
        return [add(9), add(0), add(-1), "end"] if visit else [add(1), add(2), "ok"]

    def branch(drawn, run):
        return run.branch([(drawn[0], drawn[0].rollouts[0], turn) for turn in (2, 0, 1)])

    return in_end_step(branch, trainer_for, "environment", script, **settings)


def check_branches(rows):
    assert [texts(row) for row in rows] == [
        [add(1), add(2), add(-1), "end"],
        [add(9), add(0), add(-1), "end"],
        [add(1), add(0), add(-1), "end"],
    ]
    assert [[turn.state for turn in row.turns] for row in rows] == [[0, 1, 3, 2], [0, 9, 9, 8], [0, 1, 1, 0]]
    assert [row.reward for row in rows] == [1, 0, 0]


def test_a_branch_makes_the_earlier_calls_again_and_samples_the_rest():
    check_branches(branches())


def test_a_branch_is_lost_if_the_environment_answers_otherwise(caplog):
    class Restless(Tally):
        resets = itertools.count()

        def reset(self, **row):
            self.turn_state, self.reward_so_far = 10 * next(self.resets), 0

    second_turn, first_turn, _ = branches(environment_factory=Restless)
    assert second_turn is None
    assert first_turn is not None
    assert "cannot be branched" in caplog.text


def test_solutions_are_played_through_the_tools(logged):
    solutions = [encode_solution_turns([add(2), add(1), "done"]), "just words", encode_solution_turns([add(1)] * 7)]
    trainer_settings = {"environment_factory": Tally, "reward_funcs": None}
    rows = in_end_step(
        lambda drawn, run: run.solutions(drawn[0], "solution", 3),
        make_trainer,
        [{"prompt": "q", "solution": solutions}],
        {"q": ["no"]},
        **trainer_settings,
    )
    assert [(texts(row), row.reward) for row in rows] == [([add(2), add(1), "done"], 1), (["just words"], 0)]
    assert rows[0].messages[3]["content"] == "3"
    with pytest.raises(UsageError, match="episode of several turns"):
        make_trainer([{"prompt": "q", "solution": solutions[0]}], plugins=["rlep"]).train()


def test_generate_stays_one_turn_and_only_an_environment_scores_its_episodes():
    def answer(drawn, run):
        return run.score([drawn[0].sibling(run.generate([Request(drawn[0].prompt)]))])[0].rollouts[0]

    row = in_end_step(answer, trainer_for, "tools")
    assert (row.text, row.episode, row.reward) == (doubled(1)[0], None, 0)
    with pytest.raises(UsageError, match="only the environment that played an episode can score it"):
        in_end_step(answer, trainer_for, "environment")


def test_an_episode_that_is_scored_again_shows_the_rewards_all_its_messages():
    forget = plugin(edit_groups=each_rollout(lambda row: row.replace(rewards={}, reward=None, correct=None)))
    expected = weight_update(trainer_for("tools", plugins=[Nothing()]))
    assert relative_error(weight_update(trainer_for("tools", plugins=[forget])), expected) < 1e-6


# What is refused


@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_a_plugin_of_one_turn_is_refused_with_the_reason(kind):
    writer = plugin(setup=lambda self: Needs(traits=("writes single-turn answers",)))
    with pytest.raises(UsageError, match="'mine' does not work with tools or environments: it trains on single-turn"):
        trainer_for(kind, plugins=[writer])
    with pytest.raises(UsageError, match="changes how a completion is sampled"):
        trainer_for(kind, plugins=[plugin(shape_requests=lambda self, requests: requests)])


def test_an_environment_needs_no_dataset_unless_a_plugin_must_know_its_tasks():
    def trainer(*plugins, **settings):
        settings |= {"environment_factory": Tally, "reward_funcs": None}
        return make_trainer(None, lambda prompt, sample, _: [add(sample), "ok"], plugins=plugins, **settings)

    assert relative_error(weight_update(trainer(Nothing())), weight_update(trainer(fast=False))) < 1e-4
    with pytest.raises(UsageError, match="'arpo' must choose or recognise tasks"):
        trainer("arpo")


# A rollout_func


def test_a_rollout_func_gives_each_turn_a_reward_and_a_state():
    @dataclasses.dataclass(frozen=True)
    class Room:
        name: str

    recorder = Recorder()
    fields = {"turn_rewards": lambda own: torch.tensor([len(t) for t in own[::2]])}
    fields["turn_states"] = lambda own: [Room(text) for text in own[::2]]
    with_rollout_func(recorder, **fields).train()
    first, second, *_ = recorder.drawn[0][0].rollouts
    assert [turn.reward for turn in second.turns] == [4, 2, 2]
    assert first.turns[0].state == second.turns[1].state != second.turns[0].state


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ({"turn_rewards": lambda own: [1]}, "turn_rewards has 1 entries for row . of . turns|has 1 entries"),
        ({"turn_rewards": lambda own: 1.0}, "turn_rewards has no list"),
        ({"turn_rewards": lambda own: [float("nan")] * len(own[::2])}, "must be a finite number"),
        ({"turn_states": lambda own: [object()] * len(own[::2])}, "a state must be"),
    ],
)
def test_a_malformed_field_is_refused_if_a_plugin_reads_it_and_else_passed_over(field, words, caplog):
    with pytest.raises(UsageError, match=words):
        with_rollout_func(plugin(setup=lambda self: Needs(traits=("credits turns",))), **field).train()
    with_rollout_func(Nothing(), **field).train()
    assert "only the reward functions get that field" in caplog.text


def test_an_env_mask_of_other_lengths_is_refused():
    with pytest.raises(UsageError, match="env_mask does not have the lengths"):
        with_rollout_func(env_mask=lambda own: [1]).train()


def test_a_plugin_of_one_turn_is_refused_at_the_first_episodes():
    with pytest.raises(UsageError, match="the episodes of this rollout_func"):
        with_rollout_func(plugin(setup=lambda self: Needs(traits=("reads one turn",)))).train()


def test_sample_plays_through_a_rollout_func_that_returns_episodes_even_before_the_first_draw():
    rows = []

    def filter_prompts(self, candidates, run):
        rows.extend(run.sample([run.group(0)], 2)[0].rollouts)
        return candidates

    with_rollout_func(plugin(filter_prompts=filter_prompts)).train()
    assert [(texts(row), row.reward) for row in rows] == [(["go", "yes"], 1), (["stay", "go", "no"], 0)]


@pytest.mark.parametrize("fast", [True, False])
def test_each_turn_is_trained_under_its_own_prompt(fast):
    policy, start, terms = PlainPolicy(), PlainPolicy(), []
    for step in range(2):  # the second has old log-probs, and a KL penalty
        terms = []
        for episode, advantage in zip(EPISODES, standardise([1, 0, 1, 0]), strict=True):
            for prompt, turn in zip(memory(episode), episode[::2], strict=True):
                logps, old = policy.logps(prompt, turn), start.logps(prompt, turn).detach()
                ratio, gap = (logps - old).exp(), old - logps
                gain = (ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage)
                terms.append(-gain + 0.1 * step * (gap.exp() - gap - 1))
        policy.step(torch.cat(terms).mean())
    settings = {"num_iterations": 2, "max_steps": 2, "beta": 0.1, "use_bias_correction_kl": False}
    rebuilt = {"turn_prompt_ids": lambda own: [encode(prompt) for prompt in memory(own)]}
    trainer = with_rollout_func(Nothing(), fast=fast, settings=settings, **rebuilt)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    if not fast:
        with pytest.raises(UsageError, match="own loop would ignore rollout_func's turn_prompt_ids"):
            with_rollout_func(fast=False, **rebuilt).train()


# Real sampling


def sampled_episodes(ranks=1):
    def look(drawn, run):
        rows = [row for group in drawn for row in group.rollouts]
        return rows, run.logprobs(rows), run.logprobs(rows, temperature=1 + 1e-9)

    results = []
    mine = plugin(end_step=lambda self, drawn, run: results.append(look(drawn, run)))
    trainer = make_trainer(["a", "bb"], plugins=[mine], per_device_train_batch_size=8 // ranks, **caller())
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    return results[0]


def test_the_group_sampler_records_each_turn():
    rows, recorded, computed = sampled_episodes()
    assert len({len(row.turns) for row in rows}) > 2
    for one, other in zip(recorded, computed, strict=True):
        assert one.logps == pytest.approx(other.logps, abs=1e-4)
        assert one.entropy == pytest.approx(other.entropy, abs=1e-4)


def test_two_ranks_sample_the_episodes_of_one_and_branch_and_fail_together():
    class Broken(Tally):
        def reset(self, prompt, **row):
            super().reset()
            assert prompt[0]["content"] == "q1", "no such room"

    def on_each_rank():
        half = {"per_device_train_batch_size": 4}
        with pytest.raises((AssertionError, RuntimeError), match="no such room"):
            trainer_for("environment", environment_factory=Broken, plugins=[Nothing()], **half).train()
        everywhere = lambda prompt, sample, visit: [add(9), add(0), add(-1), "end"]  # noqa: E731
        rows = in_end_step(
            lambda drawn, run: run.branch([(drawn[0], drawn[0].rollouts[0], turn) for turn in (3, 0, 1)]),
            trainer_for,
            "environment",
            everywhere,
            **half,
        )
        return sampled_episodes(ranks=2)[0], [texts(row) for row in rows]

    expected = sampled_episodes()[0]
    for rows, branched in run_on_two_ranks(on_each_rank, [trainer_for, plugin]):
        assert rows == expected
        assert branched == [[add(9), add(0), add(-1), "end"]] * 3
