"""transformers' continuous batching leaves the model as it was, and its failures are errors."""

from types import SimpleNamespace

import datasets
import peft
import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import make_trainer, tiny_model, weight_update

CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 16, "max_batch_tokens": 64},
}


def every_other(completions, **_):
    return [float(i % 2) for i in range(len(completions))]


@pytest.mark.parametrize("lora", [False, True])
def test_mixed_precision_leaves_every_weight_and_buffer_in_its_type(lora):
    model = tiny_model().to(torch.bfloat16) if lora else tiny_model()
    model.model.rotary_emb.float()
    adapter = {"peft_config": peft.LoraConfig(r=2, target_modules=["v_proj"])} if lora else {}
    settings = {"bf16": True, "max_completion_length": 3, "reward_funcs": every_other}
    trainer = make_trainer(["a"], model=model, **settings, **adapter, **CONTINUOUS)

    def types():
        return [tensor.dtype for tensor in (*trainer.model.parameters(), *trainer.model.buffers())]

    before = types()
    assert weight_update(trainer).norm() > 0
    assert types() == before


def answering(errors):
    model = tiny_model()
    outputs = {i: SimpleNamespace(generated_tokens=[5, 6], error=error) for i, error in enumerate(errors)}
    model.generate_batch = lambda prompts, **_: outputs
    return model


@pytest.mark.parametrize(("errors", "cause"), [([None, "no block is free", None, None], "no block"), ([None], "early")])
def test_a_request_that_fails_or_is_lost_is_an_error(errors, cause):
    with pytest.raises(UsageError, match=f"continuous batching: .*{cause}"):
        make_trainer(["a"], model=answering(errors), **CONTINUOUS).train()


def test_an_evaluation_stays_one():
    trainer = make_trainer(["a"], model=answering([None] * 4), per_device_eval_batch_size=4, **CONTINUOUS)
    trainer.evaluate(datasets.Dataset.from_dict({"prompt": ["a"], "answer": ["y"]}))
    assert "eval_reward" in trainer.state.log_history[-1]
