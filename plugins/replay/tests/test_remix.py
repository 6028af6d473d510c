import pytest
import torch

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update
from trl_ext_replay.remix import Remix, base_share

SCRIPT = {prompt: ["yes", "no", "nah", "n"] for prompt in ("a", "bb", "c", "dd", "e", "ff")}


@pytest.mark.parametrize("beta", [0, 0.5])
def test_replayed_rows_are_clipped_around_the_ratio_at_the_start_of_their_batch(beta):
    recorder, plugin = Recorder(), Remix(share=0.5, convex_from=1)
    settings = {"num_iterations": 2, "max_steps": 4, "epsilon": 0.05, "beta": beta, "use_bias_correction_kl": False}
    update = weight_update(make_trainer(SCRIPT, plugins=[plugin, recorder], **settings))
    assert [[group.prompt for group in batch] for batch in recorder.drawn] == [["a", "bb"], ["c"]]
    policy, base, sampled = PlainPolicy(), PlainPolicy(), {}

    def logps(model, prompt):
        return torch.cat([model.logps(prompt, text) for text in SCRIPT[prompt]])

    def kl(anchor, current):
        return (anchor - current).exp() - (anchor - current) - 1

    advantages = torch.tensor(standardise([1, 0, 0, 0])).repeat_interleave(torch.tensor([4, 3, 4, 2]))
    for prompts, share in ((["a", "bb"], 1), (["c", recorder.trained[1][1].prompt], 0.9)):
        start = {prompt: logps(policy, prompt).detach() for prompt in prompts}
        sampled = start | sampled
        for _ in range(2):
            losses = []
            for prompt in prompts:
                current = logps(policy, prompt)
                ratio, centre = (current - sampled[prompt]).exp(), (start[prompt] - sampled[prompt]).exp()
                clipped = torch.minimum(torch.maximum(ratio, centre - 0.05), centre + 0.05)
                penalty = share * kl(logps(base, prompt).detach(), current) + (1 - share) * kl(start[prompt], current)
                losses.append(beta * penalty - torch.minimum(ratio * advantages, clipped * advantages))
            policy.step(torch.cat(losses).mean())
    assert relative_error(update, policy.update) < 1e-4


def test_only_the_window_is_replayed_and_mixing_ends():
    recorder = Recorder()
    make_trainer(SCRIPT, plugins=[Remix(share=0.5, window=1, mixing_batches=3), recorder], max_steps=4).train()
    assert [len(batch) for batch in recorder.drawn] == [2, 1, 1, 2]
    assert [group.prompt for group in recorder.trained[2]] == ["dd", "c"]


def test_the_share_of_the_reference():
    assert [base_share(k, 50) for k in (50, 51, 60, 61, 500)] == pytest.approx([1, 0.9, 0.9, 0.8, 0.5])
