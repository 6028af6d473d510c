import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update

REFLECTIONS = ["y not", "look", "hm", "again"]  # one starts like a right answer, but only the retry is judged


@pytest.mark.parametrize("chat", [False, True])
def test_only_the_reflections_are_trained_and_by_their_retries(chat):
    def script(prompt, sample, _):
        if "retry" in prompt:
            return "yes" if "look" in prompt and "retry {Q}" in prompt else "no"
        return REFLECTIONS[sample] if "why?" in prompt else ["y", "n{o}", "y", "y"][sample]

    policy = PlainPolicy()
    context = "u:{Q}<eos>a:n{o}<eos>u:why?<eos>a:" if chat else "{Q}n{o}\n\nwhy?\n\n"
    pairs = zip(standardise([0, 1, 0, 0]), REFLECTIONS, strict=True)
    policy.step(-torch.cat([advantage * policy.logps(context, text) for advantage, text in pairs]).mean())
    plugins = [{"reflect-retry": {"reflect_template": "why?", "retry_template": "retry {question}"}}]
    prompt = [{"role": "user", "content": "{Q}"}] if chat else "{Q}"
    trainer = make_trainer([prompt], script, plugins=plugins, per_device_train_batch_size=4)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
