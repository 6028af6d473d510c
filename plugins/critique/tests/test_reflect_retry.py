import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update

REFLECTIONS = ["y not", "look", "hm", "again"]  # one starts like a right answer, but only the retry is judged
ATTEMPTS, PAPER = ["y", "n{o}", "y", "y"], {"train_attempts": False}


@pytest.mark.parametrize(("chat", "options"), [(False, PAPER), (True, PAPER), (False, {})])
def test_reflections_are_trained_by_their_retries_and_by_default_the_attempts_too(chat, options):
    def script(prompt, sample, _):
        if "retry" in prompt:
            return "yes" if "look" in prompt and "retry {Q}" in prompt else "no"
        return REFLECTIONS[sample] if "why?" in prompt else ATTEMPTS[sample]

    policy = PlainPolicy()
    context = "u:{Q}<eos>a:n{o}<eos>u:why?<eos>a:" if chat else "{Q}n{o}\n\nwhy?\n\n"
    pairs = zip(standardise([0, 1, 0, 0]), REFLECTIONS, strict=True)
    terms = [advantage * policy.logps(context, text) for advantage, text in pairs]
    if options != PAPER:
        terms += [a * policy.logps("{Q}", text) for a, text in zip(standardise([1, 0, 1, 1]), ATTEMPTS, strict=True)]
    policy.step(-torch.cat(terms).mean())
    plugins = [{"reflect-retry": {"reflect_template": "why?", "retry_template": "retry {question}"} | options}]
    prompt = [{"role": "user", "content": "{Q}"}] if chat else "{Q}"
    trainer = make_trainer([prompt], script, plugins=plugins, per_device_train_batch_size=4)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
