"""What a subclass of the trainer changes is honoured or refused, and never ignored."""

from functools import partial
from types import MethodType

import pytest
import trl

from tests.helpers.episode_cases import trainer_for
from trl_ext import GRPOTrainer, Plugin, Request, UsageError
from trl_ext.testing import Recorder, make_trainer, relative_error, weight_update

SCRIPT = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


class Generation:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"].clamp_(min=0)
        return batch


class Inputs:
    def _prepare_inputs(self, batch):
        inputs = super()._prepare_inputs(batch)
        return inputs | {"advantages": inputs["advantages"].clamp(min=0)}


class Loss:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"].sign()})


class Forward:
    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        logps, *rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return 2 * logps, *rest


class Loader:
    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        return [[row | {"answer": "n"} for row in batch] for batch in loader]


def update(*bases, **settings):
    return weight_update(make_trainer(SCRIPT, trainer_class=type("Mine", bases, {}), **settings))


@pytest.mark.parametrize("change", [Generation, Inputs, Loss, Forward, Loader])
def test_without_plugins_a_subclass_gets_trls_result(change):
    expected = update(change, trl.GRPOTrainer)
    assert relative_error(update(trl.GRPOTrainer), expected) > 0.1
    assert relative_error(update(change, GRPOTrainer), expected) < 1e-4
    assert relative_error(update(GRPOTrainer, type("Theirs", (change, trl.GRPOTrainer), {})), expected) < 1e-4


def test_so_does_a_method_that_is_replaced_on_the_instance():
    trainer = make_trainer(SCRIPT)
    inherited = trainer._generate_and_score_completions

    def generate(inputs):
        batch = inherited(inputs)
        return batch | {"advantages": batch["advantages"].clamp(min=0)}

    trainer._generate_and_score_completions = generate
    assert relative_error(weight_update(trainer), update(Generation, trl.GRPOTrainer)) < 1e-4


def test_with_plugins_a_changed_batch_is_refused():
    with pytest.raises(UsageError, match="_generate_and_score_completions changes 'advantages'"):
        update(Generation, GRPOTrainer, plugins=["rloo"])
    with pytest.raises(UsageError, match="base class's own _generate_and_score_completions"):
        update(GRPOTrainer, type("Theirs", (Generation, trl.GRPOTrainer), {}), plugins=["rloo"])


def test_with_plugins_a_subclass_that_only_looks_at_the_batch_trains():
    class Looks:
        def _generate_and_score_completions(self, inputs):
            return dict(super()._generate_and_score_completions(inputs))

    assert relative_error(update(Looks, GRPOTrainer, plugins=["rloo"]), update(GRPOTrainer, plugins=["rloo"])) == 0


def test_with_plugins_its_own_forward_pass_is_used_and_its_own_loss_gets_a_warning(caplog):
    assert (
        relative_error(update(Forward, GRPOTrainer, plugins=["rloo"]), 2 * update(GRPOTrainer, plugins=["rloo"])) < 1e-4
    )
    update(Loss, GRPOTrainer, plugins=["rloo"])
    assert "own _compute_loss gets trl-ext's batches" in caplog.text


def with_override(build, where, name, method):
    """The trainer that `build` makes, with `method` defined in a subclass or set on the instance."""
    if where == "subclass":
        return build(trainer_class=type("Mine", (GRPOTrainer,), {name: method}))
    trainer = build()
    setattr(trainer, name, MethodType(method, trainer))
    return trainer


@pytest.mark.parametrize("where", ["subclass", "instance"])
def test_with_plugins_the_rewards_that_an_override_returns_are_trained_on(where):
    def negated(self, inputs, prompts, completions, completion_ids_list):
        assert completions == [text for prompt in prompts[::4] for text in SCRIPT[prompt]]
        return -GRPOTrainer._calculate_rewards(self, inputs, prompts, completions, completion_ids_list)

    trainer = with_override(partial(make_trainer, SCRIPT, plugins=["rloo"]), where, "_calculate_rewards", negated)
    assert relative_error(weight_update(trainer), -update(GRPOTrainer, plugins=["rloo"])) < 1e-4


class Branches(Plugin):
    """Asks for episodes with given turns, and for episodes under a prompt of its own."""

    def edit_groups(self, groups, run):
        first = groups[0]
        branches = run.branch([(first, row, 1) for row in first.rollouts if len(row.turns) > 1])
        (guided,) = run.sample([first], 4, [[{"role": "user", "content": "quest2"}]])
        return [first.with_rollouts([*first.rollouts, *branches, *guided.rollouts]), *groups[1:]]


@pytest.mark.parametrize("where", ["subclass", "instance"])
@pytest.mark.parametrize("parent", [GRPOTrainer, trl.GRPOTrainer], ids=["calls ours", "bypasses ours"])
@pytest.mark.parametrize("name", ["_generate", "_generate_single_turn", "_tool_call_loop", "_calculate_rewards"])
def test_an_override_that_changes_nothing_leaves_the_episodes_as_they_were(name, parent, where):
    calls, plain, overridden = [], Recorder(), Recorder()

    def method(self, *args, **kwargs):
        calls.append(name)
        return getattr(parent, name)(self, *args, **kwargs)

    def episodes(recorder):
        return [(row.prompt_ids, row.completion_ids, row.reward, row.turns) for row in recorder.trained[0][0].rollouts]

    trainer_for("environment", plugins=[Branches(), plain]).train()
    with_override(partial(trainer_for, "environment", plugins=[Branches(), overridden]), where, name, method).train()
    assert calls
    assert len(episodes(plain)) == 11
    assert episodes(overridden) == episodes(plain)


def test_an_override_of_sampling_does_not_replace_the_completions_of_shaped_requests():
    class Prefixes(Plugin):
        def shape_requests(self, group, run):
            return [Request(group.prompt, run.tokenize("so "))] * 4

    def sample(self, prompt_ids, images, num_generations):
        return [self.processing_class("y<eos>")["input_ids"] for _ in prompt_ids], None, None

    recorder = Recorder()
    build = partial(make_trainer, ["a?"], plugins=[Prefixes(), recorder])
    with_override(build, "subclass", "_generate_single_turn", sample).train()
    assert [row.text for row in recorder.drawn[0][0].rollouts] == ["so y"] * 4
