import pytest
import trl

from trl_ext import UsageError
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, weight_update

SCRIPT = {"a": ["yes", "no", "?", "n"], "bb": ["y", "yep", "n", "yo"], "c": ["?", "?", "y", "?"]}
BATCH = {"per_device_train_batch_size": 12}
SHARED = (
    *("output_dir", "use_cpu", "bf16", "optim", "learning_rate", "lr_scheduler_type", "max_grad_norm", "max_steps"),
    *("num_generations", "per_device_train_batch_size", "max_completion_length", "report_to", "save_strategy"),
)


def test_each_row_is_measured_against_the_others_that_have_a_score():
    policy, advantages = PlainPolicy(), {"a": [1, -0.5, 0, -0.5], "bb": [1 / 3, 1 / 3, -1, 1 / 3]}
    terms = [
        a * policy.logps(p, text).mean() for p in advantages for a, text in zip(advantages[p], SCRIPT[p], strict=True)
    ]
    policy.step(-sum(terms) / 12)
    trainer = make_trainer(SCRIPT, plugins=["rloo"], loss_type="grpo", **BATCH)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize("normalize", [False, True])
def test_it_gives_the_update_of_trls_rloo_trainer(normalize):
    def as_rloo(model, args, **keywords):
        shared = {name: getattr(args, name) for name in SHARED}
        return trl.RLOOTrainer(model, args=trl.RLOOConfig(**shared, beta=0, normalize_advantages=normalize), **keywords)

    ours = make_trainer(SCRIPT, plugins=[{"rloo": {"normalize_advantages": normalize}}], loss_type="luspo", **BATCH)
    theirs = make_trainer(SCRIPT, trainer_class=as_rloo, **BATCH)
    assert relative_error(weight_update(ours), weight_update(theirs)) < 1e-4


def test_it_is_refused_with_rewards_that_are_normalised_first():
    with pytest.raises(UsageError, match="normalize_then_sum"):
        make_trainer(SCRIPT, plugins=["rloo"], multi_objective_aggregation="normalize_then_sum")
