"""A TRL, or a set-up of it, that the trainer cannot work with."""

import pytest
import torch
import transformers.distributed
import trl
from accelerate import ParallelismConfig

from tests.helpers.inline_plugins import trainer_with
from tests.helpers.stacks import cpus_as_accelerators
from trl_ext import UsageError
from trl_ext.backend.fallback import find_unsupported_setting
from trl_ext.testing import make_trainer, relative_error, tiny_model, weight_update
from trl_ext.testing.training import run_on_two_ranks
from trl_ext.trainer import get_session

SCRIPT = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("_calculate_rewards", lambda self, batch: None),
        ("_generate_single_turn", lambda self, prompt_ids, images, num_generations, seed: None),
    ],
    ids=["other parameters", "one more"],
)
def test_another_trl_is_refused_with_the_supported_range(monkeypatch, name, method):
    monkeypatch.setattr(trl.GRPOTrainer, name, method)
    with pytest.raises(UsageError, match=rf"TRL {trl.__version__}.*{name}.*>=1\.21,<1\.22"):
        trainer_with()


def test_a_further_result_of_trls_generation_is_an_error_and_shifts_nothing(monkeypatch):
    generate = trl.GRPOTrainer._generate
    monkeypatch.setattr(trl.GRPOTrainer, "_generate", lambda self, prompts: (None, *generate(self, prompts)))
    with pytest.raises(TypeError, match="positional arguments"):
        make_trainer(SCRIPT).train()


def test_tensor_parallelism_is_left_to_trls_loop_and_refused_with_plugins(monkeypatch):
    """Its ranks must get the same rows. Only the trainer's answer is faked: no model is really split here."""
    expected = weight_update(make_trainer(SCRIPT, trainer_class=trl.GRPOTrainer))
    monkeypatch.setattr(trl.GRPOTrainer, "get_tp_size", lambda self: 2)
    with pytest.raises(UsageError, match=r"Plugins \(rloo\) do not work with tensor parallelism"):
        make_trainer(SCRIPT, plugins=["rloo"])

    trainer = make_trainer(SCRIPT)
    assert get_session(trainer).pipeline is None
    with pytest.raises(UsageError, match="Held-out evaluation does not work with tensor parallelism"):
        get_session(trainer).backend.generation.generate_and_score([{"prompt": "a?"}], None, None)
    monkeypatch.undo()
    assert relative_error(weight_update(trainer), expected) == 0

    trainer.args.parallelism_config = ParallelismConfig(tp_size=2)
    assert "tensor parallelism" in find_unsupported_setting(trainer.args)


@pytest.mark.long
def test_a_model_that_is_split_over_two_ranks_gets_trls_update(tmp_path):
    tiny_model().save_pretrained(tmp_path)

    def update(**settings):
        split = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=split)
        settings |= {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
        settings |= {"per_device_train_batch_size": 4, "max_steps": 2, "use_cpu": False}
        trainer = make_trainer(list("abcdefgh"), model=model, **settings)

        def shards():
            return torch.cat([getattr(weight, "to_local", weight.detach)().flatten() for weight in model.parameters()])

        before = shards()
        trainer.train()
        return (shards() - before).detach()

    def on_each_rank():
        with cpus_as_accelerators("fsdp2"):
            with pytest.raises(UsageError, match="do not work with tensor parallelism"):
                update(plugins=["rloo"])
            return update(), update(trainer_class=trl.GRPOTrainer)

    for ours, trls in run_on_two_ranks(on_each_rank):
        assert trls.any()
        assert torch.equal(ours, trls)
