"""A plugin's own optimiser steps, through the real trainer, against plain gradient descent."""

import functools

import pytest
import torch

from tests.helpers.taught_plugins import Revisits
from trl_ext import Needs, Plugin, PluginError, UsageError
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update, weights

TEXTS = ["yes", "no", "yo", "nope"]
ORDINARY = list(zip(TEXTS, standardise([1.0, 0.0, 1.0, 0.0]), strict=True))
FURTHER = list(zip(TEXTS, [1.0, 0.0, -1.0], strict=False))


def step(plain, sampler, rows, surrogate, rate=1.0, most=None):
    """One clipped step on the rows, which `sampler` drew, at this share of the learning rate."""
    losses = [surrogate(plain.logps("a", text) - sampler.logps("a", text).detach(), a) for text, a in rows]
    loss = torch.cat(losses).mean()
    if most:
        norm = torch.cat([g.flatten() for g in torch.autograd.grad(loss, plain.model.parameters(), retain_graph=True)])
        rate *= min(1.0, most / float(norm.norm() + 1e-6))
    plain.step(loss * rate)


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("when", ["before", "after"])
def test_it_is_clipped_and_has_the_rate_of_the_step_beside_it(when, iterations, surrogate, logged):
    plain, steps = PlainPolicy(), 2 * iterations
    for number in range(steps):
        is_first, is_last = number % iterations == 0, number % iterations == iterations - 1
        sampler = PlainPolicy(plain.model) if is_first else sampler  # noqa: F821
        take = functools.partial(step, plain, sampler, surrogate=surrogate, rate=1 - number / steps, most=0.3)
        if when == "before" and is_first:
            take(FURTHER)
        take(ORDINARY)
        if when == "after" and is_last:
            take(FURTHER)
    trainer = make_trainer(
        {"a": TEXTS},
        plugins=[Revisits(when=when)],
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_iterations=iterations,
        max_steps=steps,
        max_grad_norm=0.3,
        lr_scheduler_type="linear",
    )
    assert relative_error(weight_update(trainer), plain.update) < 1e-4
    assert logged(trainer, "revisits/further_steps") == [1, 1]


def test_it_is_one_whole_step_where_a_batch_takes_several(surrogate):
    class Only(Plugin):
        """Silences the batch, and has its rows trained on in a further step, with the advantages still to find."""

        def setup(self, run):
            return Needs(further_steps=True)

        def edit_groups(self, groups, run):
            run.further_step(groups)
            return [group.with_rollouts([row.replace(advantage=0.0) for row in group.rollouts]) for group in groups]

    plain = PlainPolicy()
    step(plain, PlainPolicy(), ORDINARY, surrogate)
    trainer = make_trainer(
        {"a": TEXTS}, plugins=[Only()], per_device_train_batch_size=2, steps_per_generation=2, max_steps=2
    )
    assert relative_error(weight_update(trainer), plain.update) < 1e-4


def test_one_that_is_still_due_is_in_the_checkpoint(tmp_path):
    settings = {"num_iterations": 2, "max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01}
    build = functools.partial(make_trainer, {"a": TEXTS}, output_dir=tmp_path, **settings)
    whole, resumed = (build(plugins=[Revisits(when="after")], save_strategy=s, save_steps=1) for s in ("steps", "no"))
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_loss_that_is_not_finite_stops_the_run_before_the_further_step():
    class Breaks(Revisits):
        def end_step(self, trained, run):
            run.further_step([trained[0].sibling([trained[0].rollouts[0].replace(objective=run.name)])], "before")

        def objective(self, tokens):
            return tokens.logps * torch.nan

    trainer = make_trainer({"a": TEXTS}, plugins=[Breaks(when="before")])
    before = weights(trainer.model)
    with pytest.raises(PluginError, match="not finite"):
        trainer.train()
    assert torch.equal(weights(trainer.model), before)


def test_what_cannot_work_is_refused():
    sizes = {"per_device_train_batch_size": 4, "steps_per_generation": 1, "gradient_accumulation_steps": 2}
    with pytest.raises(UsageError, match="multiple of gradient_accumulation_steps"):
        make_trainer({"a": TEXTS}, plugins=[Revisits(when="after"), Recorder()], **sizes)
    with pytest.raises(UsageError, match="'revisits' and 'nft' clash"):
        make_trainer({"a": TEXTS}, plugins=[Revisits(when="after"), "nft"])
