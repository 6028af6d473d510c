"""Guards TRL's use of transformers' continuous batching."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.utils.patching import patch_attributes


@contextmanager
def guard_continuous_batching(trainer: Any) -> Iterator[None]:
    """Within it the model generates in the types that it has, and a request that fails is an error.

    Under mixed precision TRL would cast the whole model to half precision for good. It also leaves the model in
    training mode, even during an evaluation.
    """
    model = trainer.accelerator.unwrap_model(trainer.model)
    generate_batch, was_training = model.generate_batch, model.training

    def generate_all(prompts: list[list[int]], **settings: Any) -> Any:
        outputs = generate_batch(prompts, **settings)
        errors = [output.error for output in outputs.values() if output.error is not None]
        if errors or len(outputs) < len(prompts):
            cause = errors[0] if errors else "Its thread ended early; see the log above"
            raise UsageError(
                f"A request failed in transformers' continuous batching: {cause}. Change "
                "transformers_continuous_batching_config, or unset use_transformers_continuous_batching."
            )
        return outputs

    # accelerate's wrapper for mixed precision would try to convert the paged cache to float32.
    forward = vars(model).get("_original_forward", model.forward)
    with (
        patch_attributes(trainer.args, bf16=False, fp16=False),
        patch_attributes(model, generate_batch=generate_all, forward=forward),
    ):
        yield
    model.train(was_training)
