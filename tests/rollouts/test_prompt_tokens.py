"""A prompt's tokens do not depend on the other prompts in its batch."""

import pytest
from tokenizers.processors import TemplateProcessing

from trl_ext.testing import Recorder, make_trainer, tiny_tokenizer


@pytest.mark.parametrize("prompts", [["<unk>a", "b"], ["a", "<unk>b"], ["<unk>a", "<unk>b"], ["a", "b"]], ids=str)
def test_each_text_prompt_starts_with_one_bos_token(prompts):
    tokenizer, recorder = tiny_tokenizer(), Recorder()
    a, b = tokenizer.encode("ab")
    tokenizer.bos_token = "<unk>"
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<unk> $A", special_tokens=[("<unk>", bos)])
    make_trainer(prompts, processing_class=tokenizer, plugins=[recorder], max_completion_length=2).train()
    assert [group.rollouts[0].prompt_ids for group in recorder.drawn[0]] == [(bos, a), (bos, b)]
