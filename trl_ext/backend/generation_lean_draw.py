"""Spares one call of TRL's generation and scoring the work on each token that the engine has no use for."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import transformers

from trl_ext.backend.fallback import GENERATION_METHOD
from trl_ext.backend.tokenization_decoding import decode_ids
from trl_ext.utils.patching import patch_attributes

_PER_TOKEN = (1, 2, 4)
"""The places, in what `_generate` returns, of the completions' ids, their masks of tools' results, and log-probs."""
_TEXTS = 3


class LeanDraw:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._decoded: list[tuple[list[int], str]] = []
        """The ids that TRL has decoded, and their texts."""

    @contextmanager
    def lightened(self) -> Iterator[None]:
        """Enter it after any other patch of `_generate`, since it hands on less than that returns.

        TRL pads the completions into tensors for its own loss. The engine builds its own, so TRL gets only each row's
        last token for that. With plugins it also gets no texts for its table, which is then written afresh. The reward
        functions get the whole rows, and so does a subclass that sees TRL's batch.
        """
        trainer, generate, calculate = self._trainer, self._trainer._generate, self._trainer._calculate_rewards
        swaps: list[tuple[Any, Any]] = []  # what TRL is given, and what that stands for

        def generate_ends(prompts: Any) -> Any:
            whole = generate(prompts)
            lean = list(whole)
            for place in _PER_TOKEN:
                if whole[place] is not None:
                    lean[place] = [row[-1:] for row in whole[place]]
            if trainer.plugins:
                lean[_TEXTS] = [""] * len(whole[_TEXTS])
            swaps.extend(zip(lean, whole, strict=True))
            return tuple(lean)

        def calculate_on_whole_rows(*args: Any, **kwargs: Any) -> Any:
            restored = [next((whole for lean, whole in swaps if lean is given), given) for given in args]
            return calculate(*restored, **kwargs)

        patch = patch_attributes(trainer, _generate=generate_ends, _calculate_rewards=calculate_on_whole_rows)
        with nullcontext() if GENERATION_METHOD in trainer._overridden else patch:
            yield

    def keeping_texts(self) -> AbstractContextManager[None]:
        """Wraps `_generate`, and notes what it decodes, unless it runs a user's code that may copy the tokenizer."""
        trainer, tokenizer = self._trainer, self._trainer._tokenizer
        decodes_row_by_row = type(tokenizer).batch_decode is transformers.PreTrainedTokenizerBase.batch_decode
        if trainer.tools or trainer.rollout_func or not decodes_row_by_row:
            return nullcontext()
        original = tokenizer.batch_decode

        def batch_decode(sequences: Any, *args: Any, **kwargs: Any) -> Any:
            is_ragged = isinstance(sequences, list) and all(isinstance(ids, list) for ids in sequences)
            if not is_ragged or args or kwargs != {"skip_special_tokens": True}:
                return original(sequences, *args, **kwargs)
            texts = [decode_ids(tokenizer, ids) for ids in sequences]
            self._decoded = list(zip(map(list, sequences), texts, strict=True))
            return texts

        return patch_attributes(tokenizer, batch_decode=batch_decode)

    def texts(self, completion_ids: Sequence[Sequence[int]]) -> list[str]:
        """The completions without special tokens. Those that TRL has decoded are not decoded again."""
        if self._decoded and [ids for ids, _ in self._decoded] == completion_ids:  # a subclass may have changed them
            return [text for _, text in self._decoded]
        return [decode_ids(self._trainer._tokenizer, ids) for ids in completion_ids]
