"""The critics that run in the training process."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trl_ext import prompts
from trl_ext.critics.base import FIELDS, Attempt, Critic, PromptedCritic, Review
from trl_ext.errors import UsageError
from trl_ext.importing import load_object
from trl_ext.quoting import quoted
from trl_ext.run import Run
from trl_ext.types import Request


class TemplateCritic(Critic):
    template: Annotated[str, prompts.fields(optional=FIELDS)] = "{verdict}"

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        return [self.template.format_map(attempt.fields) for attempt in attempts]


class PolicyCritic(PromptedCritic):
    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        requests = []
        for attempt in attempts:
            # Without the task's system message, which asks for an answer and not for a critique.
            prompt = prompts.with_question(attempt.group.prompt[-1:], self._ask(attempt, run))
            requests.append(Request(prompt, max_tokens=self.max_tokens))
        return [rollout.text for rollout in run.generate(requests)]


def _load_if_named(function: object) -> object:
    return load_object(function) if isinstance(function, str) else function


class FunctionCritic(Critic):
    function: Annotated[Callable[..., Any], BeforeValidator(_load_if_named)]

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        return run.once(lambda: [self._call(attempt) for attempt in attempts])

    def _call(self, attempt: Attempt) -> Any:
        try:
            return self.function(**attempt.fields, row=attempt.group.row)
        except Exception as error:  # the user's code; a plain error can be sent to the other ranks
            return RuntimeError(f"{type(error).__name__}: {error}")


class ModelCritic(PromptedCritic):
    """A frozen transformers model on the first rank. It decodes greedily, so it needs no random state."""

    model: str
    device: str | None = None
    """By default, that of training."""
    batch_size: int = Field(8, ge=1)

    def check(self, run: Run) -> None:
        import transformers

        if transformers.integrations.is_deepspeed_zero3_enabled():
            raise UsageError("under ZeRO-3 a `model` critic cannot run on one rank. Serve it, and use an `endpoint`.")
        try:
            if run.dataset is not None:
                transformers.AutoConfig.from_pretrained(self.model)
        except Exception as error:  # the hub, the network and each model have errors of their own
            raise UsageError(f"cannot load the critic's model {self.model!r}: {str(error).splitlines()[0]}") from None

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        asked = [self._ask(attempt, run) for attempt in attempts]
        device = self.device or run.args.device

        def write_all() -> list[Review]:
            reviews = []
            for start in range(0, len(asked), self.batch_size):
                reviews += self._write(asked[start : start + self.batch_size], device)
            return reviews

        return run.once(write_all)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The tokenizer and the model, which load on first use and leave the run's random state as it was."""
        import torch
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        with torch.random.fork_rng(devices=[]):
            return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(self.model)

    def _write(self, asked: Sequence[str], device: Any) -> list[Review]:
        """The model's replies to one batch of requests, or the same error for each."""
        tokenizer, model = self._loaded
        model = model.to(device)
        if str(device).startswith("cpu"):
            model = model.float()
        texts = [quoted(text, tokenizer) for text in asked]
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(texts, padding=True, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
        try:
            output = model.generate(
                input_ids=inputs["input_ids"].to(device),
                attention_mask=inputs["attention_mask"].to(device),
                do_sample=False,
                max_new_tokens=self.max_tokens,
                pad_token_id=tokenizer.pad_token_id,
            )
        except (RuntimeError, IndexError) as error:  # out of memory, or of positions
            return [RuntimeError(str(error).partition("\n")[0])] * len(asked)
        return list(tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
