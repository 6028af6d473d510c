"""The trainer on a GPU if there is one. `make test-gpu` and tools/gpu.sh run this, among others."""

import pytest
import torch
from peft import LoraConfig

from tests.helpers.taught_plugins import Distils, Revisits
from trl_ext import MovingAverage, kernels
from trl_ext.testing import make_trainer, relative_error, tiny_model, tiny_tokenizer, weight_update

pytestmark = [
    pytest.mark.filterwarnings("error:The Triton kernel", "error:Variable-length FlashAttention"),
    pytest.mark.self_test,
]
ROLLOUTS = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "nay", "nope", "nah"]}


def trainer_with(script, **settings):
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    defaults = {"peft_config": lora, "plugins": ["edge-advantage", {"clip-cov": {"lower": 0.1, "ratio": 0.1}}]}
    use_cpu = not torch.cuda.is_available()
    return make_trainer(list(ROLLOUTS), script, use_cpu=use_cpu, **defaults | settings)


def test_the_fast_paths_give_the_plain_update():
    plain, fast = (weight_update(trainer_with(ROLLOUTS, fast=fast)) for fast in (False, True))
    assert relative_error(fast, plain) < 1e-4


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [("mistral", {}), ("gemma2", {"attn_implementation": "eager", "final_logit_softcapping": 2.0})],
    ids=["window", "caps"],
)
def test_windows_caps_and_a_trained_head_give_the_plain_update(architecture, config, bf16):
    def train(fast, bf16):
        model = tiny_model(architecture, sliding_window=4, **config)
        settings = {"peft_config": None, "plugins": [], "activation_checkpointing": True}
        trainer = trainer_with(ROLLOUTS, model=model, fast=fast, bf16=bf16, **settings)
        return weight_update(trainer), trainer.fast_paths.disabled

    (update, off), (exact, _) = train(True, bf16), train(False, False)
    assert list(off) == ["group_sampler"]  # the script replaces `generate`
    limit = 2 * relative_error(train(False, True)[0], exact) if bf16 else 1e-4
    assert relative_error(update, exact) < limit


@pytest.mark.parametrize("bf16", [False, True])
def test_every_path_passes_its_trial_and_trains(bf16):
    trainer = trainer_with(
        None, bf16=bf16, reward_funcs=lambda completion_ids, **_: [ids[0] % 2 for ids in completion_ids]
    )
    assert 0 < weight_update(trainer).norm() < torch.inf
    assert trainer.fast_paths.disabled == {}


@pytest.mark.parametrize("k", [0, len(tiny_tokenizer())])
def test_a_moving_teacher_and_further_steps_give_in_bf16_about_the_update_of_the_cpu(k):
    """The step is too small to reach the clip, and the top k has no border. At either, rounding makes a token jump."""

    def train(**settings):
        plugins = [Distils(model=MovingAverage(0.5), k=k, added=True), Revisits(when="after")]
        return weight_update(make_trainer(ROLLOUTS, plugins=plugins, max_steps=2, learning_rate=3e-4, **settings))

    assert relative_error(train(use_cpu=not torch.cuda.is_available(), bf16=True), train()) < 0.05


@pytest.mark.gpu
def test_no_kernel_waits_for_the_device():
    x = torch.randn(8, 2000, device="cuda", requires_grad=True)
    mask, rows = x.detach() > 0, torch.arange(8, device="cuda")

    def run():
        covariance = kernels.token_covariance(x, x, mask)
        chosen = kernels.select_in_window(covariance, mask, kernels.keyed_uniform(1, rows, 2000), 0, 1, 0.1)
        loss = kernels.clipped_surrogate(x, x, ~chosen * 1.0, mask, 0.8, 1.2) + kernels.weighted_sum(
            covariance, x, mask
        )
        (loss + kernels.masked_row_mean(x, mask).sum() + kernels.one_pass_head(x, x.detach(), rows)[0].sum()).backward()

    run()  # the self-checks do wait, once
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
