"""A tiny vision-language model, with its processor and pictures for it."""

from typing import Any

import numpy as np
import torch
import transformers

from trl_ext.testing.agents import CHAT_TEMPLATE, agent_tokenizer
from trl_ext.testing.models import tiny_model

_SIDE, _PATCH = 8, 4  # pixels, so an image takes four tokens


def tiny_processor() -> Any:
    """`agent_tokenizer`, with one more token for images."""
    tokenizer = agent_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
    return transformers.LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=_PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )


def tiny_vision_model() -> Any:
    """A Llava around `tiny_model`, the same at every call. It never samples the token of an image."""
    text = tiny_model().config
    image_token, text.vocab_size = text.vocab_size, text.vocab_size + 1
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=_SIDE, patch_size=_PATCH, initializer_range=0.2, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=image_token, vision_feature_layer=-1
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [image_token]
    return model


def tiny_image(seed: int) -> Any:
    """A picture of noise."""
    from PIL import Image  # only tests of images need Pillow

    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8))
