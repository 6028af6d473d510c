import statistics

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, weight_update

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["y", "yep", "n", "never"]}


def test_the_expert_is_imitated_below_two_successes_and_joins_no_baseline(with_columns):
    policy = PlainPolicy()
    rewards = {prompt: [float(text[0] == "y") for text in texts] for prompt, texts in SCRIPT.items()}
    scale = statistics.stdev(rewards["a"] + rewards["bb"]) + 1e-4
    terms = [policy.logps("a", "yellow")]
    for prompt, texts in SCRIPT.items():
        for text, reward in zip(texts, rewards[prompt], strict=True):
            terms.append((reward - statistics.fmean(rewards[prompt])) / scale * policy.logps(prompt, text))
    policy.step(-sum(term.sum() for term in terms) / sum(map(len, terms)))
    data = with_columns(SCRIPT, solution=["yellow", "yonder"])
    trainer = make_trainer(data, SCRIPT, plugins=["ahpo"], loss_type="dapo", scale_rewards="batch")
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
