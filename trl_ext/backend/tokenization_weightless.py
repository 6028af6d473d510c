"""What the trainer does with prompts and completions, for a model whose weights are not loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import transformers
import trl
from trl import chat_template_utils as templates
from trl.data_utils import prepare_multimodal_messages

from trl_ext.api.types import Prompt
from trl_ext.backend.tokenization import CompletionEncoder
from trl_ext.errors import UsageError

_TEMPLATE_CURE = "Use a model that was made for tools, or save a copy with a template that TRL knows (docs/agents.md)."


class TokenizerOnlyTrainer:
    """Stands in for a trainer that has no environments. Its attributes have the names that TRL reads."""

    tools: Sequence[Any] = ()
    environment_factories = chat_template = None

    def __init__(self, config: Any, processing_class: Any, args: Any) -> None:
        self.config, self.processing_class, self.args = config, processing_class, args
        self.chat_template_kwargs = args.chat_template_kwargs or {}
        self._is_vlm = isinstance(processing_class, transformers.ProcessorMixin)
        self.tokenizer = processing_class.tokenizer if self._is_vlm else processing_class
        self.encoder = CompletionEncoder(processing_class, template_kwargs=self.chat_template_kwargs)

    def set_tools(self, tools: Sequence[Any], model_name: str) -> None:
        """Describe these tools in every prompt from now on. Refuses a chat template that TRL cannot use with them."""
        self.tools, processor = tools, self.processing_class
        if not templates.supports_tool_calling(processor):
            raise UsageError(f"The chat template of {model_name!r} cannot show calls of tools. {_TEMPLATE_CURE}")
        try:
            if not self._parses_replies:
                templates.add_response_schema(processor)
            if not templates.is_chat_template_prefix_preserving(processor):
                self.chat_template = templates.get_training_chat_template(processor)
        except ValueError:
            raise UsageError(
                f"TRL does not know how the chat template of {model_name!r} writes a call of a tool. {_TEMPLATE_CURE}"
            ) from None

    @property
    def _parses_replies(self) -> bool:
        return any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))

    def tokenize(self, prompt: Prompt) -> list[int]:
        return list(trl.GRPOTrainer._tokenize_prompts(self, [prompt])[0][0])

    def render_prompt_with_images(self, row: Mapping[str, Any]) -> str:
        """The row's prompt as the policy reads it. An image shows as its placeholder."""
        images = row.get("images") or [image for image in [row.get("image")] if image is not None]
        messages = prepare_multimodal_messages(row["prompt"], images)
        settings = {"add_generation_prompt": True, "tokenize": False, "tools": self.tools or None}
        settings |= {"chat_template": self.chat_template, **self.chat_template_kwargs}
        return str(self.processing_class.apply_chat_template(messages, **settings))

    def decode_completion(self, prompt: Prompt, prompt_ids: list[int], ids: list[int]) -> Any:
        """These tokens in the form in which reward functions get them."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt, str):
            return text
        if self._parses_replies:
            return [templates.parse_response(self.tokenizer, ids, prefix=prompt_ids)]
        return [{"role": "assistant", "content": text}]
