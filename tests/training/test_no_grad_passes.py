"""The passes without gradient read each row once at most, and none that nothing needs."""

import pytest
import torch

from tests.helpers.vllm_server import vllm_server  # noqa: F401 (the fixture `server`)
from trl_ext.models.forward import ForwardRunner
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, tiny_tokenizer, weight_update

CUT = "not within the limit"
SCRIPT = {"live?": ["yes", "no", "yep", CUT], "flat?": ["n", "nope", "nah", "never"]}
LIVE, FLAT = SCRIPT["live?"][:3], SCRIPT["flat?"]
CLIP_COV = {"clip-cov": {"ratio": 0.1, "lower": 0.0}}
PENALISED = {"repetition_penalty": 1.1, "vllm_importance_sampling_correction": False}


@pytest.fixture
def rows_read(monkeypatch):
    """The completions that go through the model without gradient, once training has begun."""
    texts, run = [], ForwardRunner.run

    def noting(self, model, rows, *args, **kwargs):
        if not torch.is_grad_enabled() and "dead_rows" in self.paths:
            texts.extend(tiny_tokenizer().decode(row.completion_ids, skip_special_tokens=True) for row in rows)
        return run(self, model, rows, *args, **kwargs)

    monkeypatch.setattr(ForwardRunner, "run", noting)
    return texts


@pytest.mark.parametrize(
    ("plugins", "needed"),
    [(["edge-advantage"], LIVE), (["edge-advantage", CLIP_COV], LIVE + FLAT)],  # Clip-Cov's means span flat rows too
)
def test_one_reading_serves_the_plugins_and_the_old_log_probs(rows_read, plugins, needed):
    make_trainer(SCRIPT, plugins=plugins, num_iterations=2, max_steps=2, mask_truncated_completions=True).train()
    assert sorted(rows_read) == sorted(needed)


def test_a_masked_row_that_is_not_read_stays_out_of_edges_mean():
    policy, advantages = PlainPolicy(), standardise([1, 0, 1, 0])
    entropies = [policy.entropy("live?", text).mean().item() for text in LIVE]
    rows = zip(LIVE, advantages, entropies, strict=False)
    policy.step(-sum(a * sum(entropies) / 3 / own * policy.logps("live?", text).mean() for text, a, own in rows) / 8)
    trainer = make_trainer(SCRIPT, plugins=["edge-advantage"], loss_type="grpo", mask_truncated_completions=True)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize(
    ("plugins", "sampling", "needed"),
    [
        ([CLIP_COV], {}, []),
        (["edge-advantage", CLIP_COV], {}, LIVE),
        ([CLIP_COV], PENALISED, LIVE + FLAT),
    ],
)
def test_vllms_log_probs_serve_clip_cov_unless_a_filter_changed_them(server, rows_read, plugins, sampling, needed):
    server.script = lambda prompt, sample: SCRIPT[prompt][sample]
    settings = {"plugins": plugins, "temperature": 0.7, "mask_truncated_completions": True, **sampling}
    trainer = make_trainer(list(SCRIPT), **settings, **server.settings)
    update = weight_update(trainer)
    assert sorted(rows_read) == sorted(needed)
    assert trainer.outcomes[-1].effects["tokens_dropped"] > 1
    assert relative_error(update, weight_update(make_trainer(SCRIPT, **settings))) < 1e-4
