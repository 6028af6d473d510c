import datasets
import numpy as np
import pytest

from trl_ext import UsageError
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update
from trl_ext_curriculum.vade import Vade, decayed, most_informative

ROLLOUTS = {f"p{i}": ["y" * (j + 1) if j < i % 5 else "n" * (j + 1) for j in range(4)] for i in range(10)}


def test_the_score_prefers_a_third_to_a_half():
    assert most_informative(np.array([0.0, 0.5, 1 / 3, 1.0, 0.25]), 3).tolist() == [2, 4, 1]


def test_each_step_trains_on_the_best_draws_from_the_posterior_of_the_step_before():
    generators = []

    class Watched(Vade):
        def select_prompts(self, count, candidates, run):
            generators.append(run.rng.bit_generator.state)
            return super().select_prompts(count, candidates, run)

    vade, recorder = Watched(decay_selected=0.3, decay_idle=0.9), Recorder()
    trainer = make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=[vade, recorder], max_steps=6, loss_type="grpo")
    update = weight_update(trainer)

    policy, alpha, beta, rng = PlainPolicy(), np.zeros(10), np.zeros(10), np.random.default_rng()
    for rng.bit_generator.state, groups in zip(generators, recorder.trained, strict=True):
        p = rng.beta(alpha + 1, beta + 1)
        chosen = sorted(range(10), key=lambda i: -p[i] * (1 - p[i]) ** 2)[:2]
        assert [group.prompt_id for group in groups] == chosen
        loss = 0
        for i in range(10):
            right = i % 5
            alpha[i], beta[i] = (
                (0.3 * alpha[i] + right, 0.3 * beta[i] + 4 - right) if i in chosen else (0.9 * alpha[i], 0.9 * beta[i])
            )
            for completion, advantage in zip(
                ROLLOUTS[f"p{i}"], standardise([j < right for j in range(4)]), strict=True
            ):
                loss -= (i in chosen) * advantage * policy.logps(f"p{i}", completion).mean() / 8
        policy.step(loss)
    assert relative_error(update, policy.update) < 1e-4
    assert vade.state_dict() == pytest.approx(np.stack([alpha, beta], axis=1))


def test_a_streamed_dataset_is_refused():
    stream = datasets.Dataset.from_dict({"prompt": list(ROLLOUTS)}).to_iterable_dataset()
    with pytest.raises(UsageError, match="streamed"):
        make_trainer(stream, plugins=["vade"])


def test_it_draws_fewer_flat_groups_from_a_policy_that_stands_still():
    rates, rng = np.repeat([0.99, 0.99, 0.19, 0.07, 0.02, 0.01, 0, 0], 32), np.random.default_rng(0)
    counts, flat = np.zeros((256, 2)), []
    for _ in range(64):
        chosen = most_informative(rng.beta(*(counts.T + 1)), 16)
        correct = rng.binomial(8, rates[chosen])
        flat += (correct % 8 == 0).tolist()
        counts = decayed(counts, {i: (k, 8 - k) for i, k in zip(chosen, correct, strict=True)}, 0.2, 0.999)
    assert np.mean(flat) < np.mean(rates**8 + (1 - rates) ** 8) - 0.1
