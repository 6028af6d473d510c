import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, tiny_image, weight_update

SCRIPT = {"a": ["n", "no", "nah", "y"], "say {y}\n\na\n\n": ["yes", "yo", "nix", "yep"]}


@pytest.mark.parametrize("options", [{}, {"document": "say {y}", "column": "absent"}])
def test_guided_rows_share_the_baseline_and_are_trained_without_the_document(options, with_columns, surrogate):
    policy, texts = PlainPolicy(), [text for part in SCRIPT.values() for text in part]
    advantages = standardise([float(text[0] == "y") for text in texts])
    old = [policy.logps("a", text).detach() for text in texts]
    for _ in range(2):
        rows = zip(texts, old, advantages, strict=True)
        policy.step(torch.cat([surrogate(policy.logps("a", text) - was, a) for text, was, a in rows]).mean())
    data = with_columns("a", solution=["say {y}"])
    trainer = make_trainer(data, SCRIPT, plugins=[{"policy-rollout": options}], num_iterations=2, max_steps=2)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_guided_rows_see_the_image_with_the_document_and_keep_it_without():
    own, guided, asked = ["n", "no", "nah", "y"], ["yes", "yo", "nix", "yep"], set()

    def script(prompt, sample, _):
        asked.add(prompt)
        return (guided if "rules" in prompt else own)[sample]

    rows = [{"prompt": question, "image": tiny_image(i)} for i, question in enumerate("ab")]
    trainer = make_trainer(rows, script, plugins=[{"policy-rollout": {"document": "rules"}}])
    policy, terms = PlainPolicy(trainer.model), []
    for row in rows:
        for a, text in zip(standardise([float(text[0] == "y") for text in own + guided]), own + guided, strict=True):
            terms.append(a * policy.turn_logps(row["prompt"], [text], row["image"])[0])
    policy.step(-torch.cat(terms).mean())
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert asked == {"a", "b", "rules\n\na", "rules\n\nb"}
