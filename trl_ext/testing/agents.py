"""Tool calls and images for the tiny model: a chat template, scripted episodes, an environment, and a vision model."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from trl_ext.kernels import pad_rows
from trl_ext.testing.models import tiny_model, tiny_tokenizer

AgentScript = Callable[[str, int, int], str | Sequence[str]]
"""Returns an episode's turns.

It is given the prompt, the number of the prompt's episode in this call on this rank, and how many earlier calls started
an episode from that prompt.
"""

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content or [] %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}"
    "{% for call in message.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]"
    "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<eos>a:",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\[(?P<name>\w+) ",
            "close": "]",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<eos>", "content": "text"},
    },
}


def agent_tokenizer() -> Any:
    """Return `tiny_tokenizer` with a chat template for tools.

    An episode is written as `u:question<eos>a:[add {"n":1}]<eos>t:result<eos>a:answer<eos>`.
    """
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, _RESPONSE_TEMPLATE
    return tokenizer


def call(tool: str, **arguments: Any) -> str:
    """Return the text of a turn in which the tiny model calls a tool. The arguments must not contain `]`."""
    return f"[{tool} {json.dumps(arguments, separators=(',', ':'))}]"


class Tally:
    """An environment with one tool, `add`. Its state is the total so far, and each call that makes it 3 earns 1."""

    def reset(self, **row: Any) -> None:
        self.turn_state, self.reward_so_far = 0, 0.0

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: What to add.
        """
        self.turn_state += n
        self.reward_so_far += self.turn_state == 3
        return self.turn_state

    def get_reward(self) -> float:
        return self.reward_so_far


_CALLS = (call("add", n=1), call("add", n=2))


def tool_calling_tokenizer() -> Any:
    """Return `agent_tokenizer` with two more tokens, each of which is a whole call of `add`."""
    tokenizer = agent_tokenizer()
    tokenizer.add_tokens(list(_CALLS))
    return tokenizer


def tool_calling_model() -> Any:
    """Return an untrained tiny model that calls `add` in about half of its turns, and ends each turn quickly.

    Its attention is permanently disabled, so each token depends only on the token before it. A tool's result always
    ends in the same token, so the content of a result cannot change the update.
    """
    tokenizer = tool_calling_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    boosts = {"<eos>": 1.4, "y": 1.0, "n": 1.0} | dict.fromkeys(_CALLS, 1.3)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_().requires_grad_(False)
            layer.mlp.down_proj.weight.mul_(0.1)
        model.model.embed_tokens.weight[:, 0] = 2.0  # every token has this feature, so it acts as a bias
        model.lm_head.weight[:, 0] = 0.0
        for token, boost in boosts.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(token), 0] = boost
    return model


def script_by_question(episodes: Mapping[str, Sequence[str | Sequence[str]]]) -> AgentScript:
    """Return a script that looks up a prompt's episodes under the longest question that the prompt contains."""

    def script(prompt: str, sample: int, _: int) -> str | Sequence[str]:
        candidates = episodes[max((question for question in episodes if question in prompt), key=len)]
        return candidates[sample % len(candidates)]

    return script


def script_agent(model: Any, script: AgentScript) -> Any:
    """Make `model.generate` follow a script turn by turn, and return the model.

    The prompt that the script receives is the text before the first turn.
    """
    tokenizer, visits = tiny_tokenizer(), Counter[str]()
    running: list[tuple[str, Sequence[str]]] = []  # each episode's text so far, and all its turns

    def turns_for(context: str, seen: Counter[str]) -> Sequence[str]:
        for i, (text_so_far, turns) in enumerate(running):
            if context.startswith(f"{text_so_far}t:"):
                del running[i]
                return turns
        prompt = (
            context.partition("<eos>a:")[0].removeprefix("u:") if "<eos>t:" in context else _extract_question(context)
        )
        seen[prompt] += 1
        turns = script(prompt, seen[prompt] - 1, visits[prompt])
        return [turns] if isinstance(turns, str) else turns

    def generate(input_ids: torch.Tensor, generation_config: Any, **_: Any) -> torch.Tensor:
        seen, continuing, completions = Counter[str](), [], []
        for context in tokenizer.batch_decode(input_ids):
            context = context.replace("<pad>", "")
            turns, number = turns_for(context, seen), context.count("]<eos>t:")
            text = f"{turns[number] if number < len(turns) else ''}<eos>"
            continuing.append((context + text, turns))
            completions.append(tokenizer(text)["input_ids"][: generation_config.max_new_tokens])
        running[:] = continuing
        visits.update(seen.keys())
        return torch.cat([input_ids, pad_rows(completions, dtype=torch.int64, device=input_ids.device)], dim=1)

    model.generate = generate
    return model


def _extract_question(context: str) -> str:
    """Return a context without the chat template's opening and its generation prompt."""
    return context.removeprefix("u:").removesuffix("<eos>a:")


_IMAGE_SIZE, _PATCH_SIZE = 8, 4  # pixels, so an image takes four tokens


def tiny_processor() -> Any:
    """Return the processor of `tiny_vision_model`, whose tokenizer is `agent_tokenizer` plus an image token."""
    tokenizer = agent_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": _IMAGE_SIZE}, crop_size=_IMAGE_SIZE)
    return transformers.LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=_PATCH_SIZE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )


def tiny_vision_model() -> Any:
    """Return a Llava model around `tiny_model`, with the same weights on every call.

    It never samples the image token.
    """
    text = tiny_model().config
    image_token, text.vocab_size = text.vocab_size, text.vocab_size + 1
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        image_size=_IMAGE_SIZE, patch_size=_PATCH_SIZE, initializer_range=0.2, **sizes
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=image_token, vision_feature_layer=-1
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [image_token]
    return model


def tiny_image(seed: int) -> Any:
    """Return a small PIL image of random noise, which depends only on `seed`."""
    from PIL import Image  # only tests of images need Pillow

    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(_IMAGE_SIZE, _IMAGE_SIZE, 3), dtype=np.uint8)
    )
