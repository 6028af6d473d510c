"""A short run of any plugins on any device, for the tests that compare a device with the CPU."""

from peft import LoraConfig

from tests.helpers.plugin_options import OPTIONS, ROOMY
from tests.helpers.sharded_runs import sample_alike_on_any_ranks
from trl_ext.testing import weight_update
from trl_ext.testing.short_runs import make_short_run

FAST_PATHS = {"dead_rows", "shared_prompt", "one_pass_head", "group_sampler"}
OTHER_MODES = [
    {"clip-cov": OPTIONS["clip-cov"] | {"scope": "micro_batch"}},
    {"kl-cov": {"scope": "micro_batch", "ratio": 0.1}},
    {"max-at-k": {"max_drift": 0.3}},
    {"nft": {"level": "sequence"}},
]


def with_options(names, options=OPTIONS):
    return [{name: options.get(name)} for name in names]


def train(plugins, device="cpu", keyed_generate=False, **settings):
    """The update, the fast paths that were off, and the plugins that did nothing.

    The group sampler draws alike on any device. `generate` does so only with `keyed_generate`.
    """
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    for plugin in plugins:
        settings = ROOMY.get(plugin if isinstance(plugin, str) else next(iter(plugin)), {}) | settings
    trainer = make_short_run(plugins, use_cpu=device == "cpu", **({"peft_config": lora} | settings))
    assert {weight.device.type for weight in trainer.model.parameters()} == {device}
    if keyed_generate:
        sample_alike_on_any_ranks(trainer)
    update = weight_update(trainer)
    idle = [outcome.plugin for outcome in trainer.outcomes if outcome.idle_reason]
    return update.numpy(), trainer.fast_paths.disabled, idle
