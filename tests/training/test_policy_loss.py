"""trl-ext's own clipped loss against TRL's, and the settings and overrides for which it must stand aside."""

from functools import wraps

import pytest
import torch
import trl
from transformers import TrainerCallback

from trl_ext import GRPOTrainer, Needs, Plugin
from trl_ext.backend.policy import TrlLoss
from trl_ext.testing import make_trainer, relative_error, weight_update

SCRIPT = {
    "one?": ["yes", "no", "not so", "y"],
    "3": ["yy", "what", "negative", "y, sure"],
    "4": ["y", "ye", "nah", "n"],
}
OFF_POLICY = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.005, "epsilon": 0.03, "epsilon_high": 0.08}
LEARNING_RATES = {"grpo": 0.007, "bnpo": 0.005, "dr_grpo": 0.02, "dapo": 0.005, "luspo": 0.0012}
"""For each loss type, one at which some ratios pass each bound, and some pass neither."""
SPLIT = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
TRLS_PASSES = {"fast": {"dead_rows": False, "shared_prompt": False}}
"""With these, each pass is one of TRL's micro-batches, so even the extremes among the metrics can be compared."""


@pytest.fixture
def calls_of_trl(monkeypatch):
    """Gets an entry for each of the run's passes that goes to TRL's loss. The start-up example has 7 rows."""
    calls, policy_loss = [], TrlLoss.policy_loss

    def counted(self, output, *args):
        calls.extend([None] * (len(output.logps) != 7))
        return policy_loss(self, output, *args)

    monkeypatch.setattr(TrlLoss, "policy_loss", counted)
    return calls


def train(**settings):
    """Return the update, and the last step's loss and the metrics of its passes."""
    trainer = make_trainer(SCRIPT, **(OFF_POLICY | SPLIT | settings))
    update, (*_, last) = weight_update(trainer), (row for row in trainer.state.log_history if "loss" in row)
    metrics = {name.removesuffix("/trained"): value for name, value in last.items()}
    return update, {name: metrics[name] for name in metrics if name.startswith(("loss", "entropy", "clip_ratio", "kl"))}


def assert_same(ours, trls):
    assert relative_error(ours[0], trls[0]) < 1e-4
    assert ours[1] == pytest.approx(trls[1], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LEARNING_RATES)
def test_it_gives_trls_update_and_metrics_when_both_bounds_clip(loss_type, level, calls_of_trl):
    settings = {"loss_type": loss_type, "importance_sampling_level": level, "learning_rate": LEARNING_RATES[loss_type]}
    stock = train(trainer_class=trl.GRPOTrainer, **settings)
    assert 0 < stock[1]["clip_ratio/low_mean"] != stock[1]["clip_ratio/high_mean"] > 0
    assert stock[1]["clip_ratio/region_mean"] < 1
    assert_same(train(**TRLS_PASSES, **settings), stock)
    assert not calls_of_trl


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": 1.5},
        {"mask_truncated_completions": True, "max_completion_length": 5},
        {"mask_truncated_completions": True, "max_completion_length": 5, "importance_sampling_level": "sequence"},
    ],
    ids=str,
)
def test_so_it_does_without_a_lower_bound_and_with_masked_rollouts(settings, calls_of_trl):
    assert_same(train(**TRLS_PASSES, **settings), train(trainer_class=trl.GRPOTrainer, **settings))
    assert not calls_of_trl


class Uneven(Plugin):
    """Gives each token its own advantage and weight, and some of them a weight of 0."""

    scope: str

    def setup(self):
        return Needs(token_scope=self.scope)

    def shape_advantages(self, groups):
        def vary(row):
            return row.replace(advantage=[row.advantage + 0.7 * (i % 3 - 1) for i in range(row.length)], weight=0.5)

        return [group.with_rollouts([vary(group.rollouts[0]), *group.rollouts[1:]]) for group in groups]

    def token_weights(self, tokens):
        return (tokens.rows[:, None] + torch.arange(tokens.mask.shape[1])) % 3 / 2


@pytest.mark.parametrize(
    ("level", "scope", "epsilon"), [("token", "batch", 0.03), ("token", "row", 0.0), ("sequence", "micro_batch", 0.01)]
)
def test_with_per_token_weights_and_advantages_it_equals_trls_loss(level, scope, epsilon, calls_of_trl):
    settings = {"plugins": [Uneven(scope=scope)], "importance_sampling_level": level, "epsilon": epsilon}
    ours = train(**TRLS_PASSES, **settings)
    assert not calls_of_trl
    assert ours[1]["clip_ratio/region_mean"] > 0
    assert_same(ours, train(fast=False, **settings))
    assert len(calls_of_trl) == 6


@pytest.mark.parametrize(
    "settings",
    [{"loss_type": "sapo"}, {"delta": 99.0}, {"off_policy_mask_threshold": 99.0}, {"top_entropy_quantile": 0.999}],
    ids=str,
)
def test_other_settings_go_to_trl_even_where_the_example_would_not_show_them(settings, calls_of_trl, caplog):
    train(max_steps=1, **TRLS_PASSES, **settings)
    assert len(calls_of_trl) == 3
    assert "differs" not in caplog.text


def test_a_setting_that_a_callback_changes_is_followed():
    def update(**settings):
        class Changes(TrainerCallback):
            def on_step_end(self, args, *_, **__):
                trainer.epsilon_low, args.delta = 0.1, (1.01 if trainer.state.global_step == 2 else None)

        trainer = make_trainer(SCRIPT, **OFF_POLICY | {"num_iterations": 3, "max_steps": 3}, **settings)
        trainer.add_callback(Changes())
        return weight_update(trainer)

    assert relative_error(update(), update(trainer_class=trl.GRPOTrainer)) < 1e-4


@pytest.mark.parametrize("where", ["subclass", "base class", "instance"])
def test_with_plugins_an_overridden_loss_is_called_for_every_pass(where):
    rows = []

    def compute_loss(self, model, inputs):
        rows.append(len(inputs["advantages"]))
        return trl.GRPOTrainer._compute_loss(self, model, inputs)

    theirs = type("Theirs", (trl.GRPOTrainer,), {"_compute_loss": compute_loss})
    bases = {
        "subclass": (type("Mixin", (), {"_compute_loss": compute_loss}), GRPOTrainer),
        "base class": (GRPOTrainer, theirs),
    }
    kind = type("Mine", bases.get(where, (GRPOTrainer,)), {})
    trainer = make_trainer(SCRIPT, trainer_class=kind, plugins=["rloo"], **SPLIT, **TRLS_PASSES)
    if where == "instance":
        trainer._compute_loss = compute_loss.__get__(trainer)
    trainer.train()
    assert rows == [4, 4, 4]


@pytest.mark.parametrize("change", ["loss", "gradient", "entropy", "novelty"])
def test_if_trls_own_loss_changes_it_is_used_with_a_warning(change, monkeypatch, caplog, calls_of_trl):
    original = trl.GRPOTrainer._compute_loss

    @wraps(original)
    def changed(self, model, inputs):
        loss = original(self, model, inputs)
        if change in ("entropy", "novelty"):
            self._metrics["train"][change][-1:] = [0.5]
        return {"loss": loss + 1, "gradient": 2 * loss - loss.detach()}.get(change, loss)

    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", changed)
    train(max_steps=1, **TRLS_PASSES)
    assert len(calls_of_trl) == 3
    assert caplog.text.count(f"differs from this TRL's in {change!r}") == 1
