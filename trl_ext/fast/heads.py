"""Which heads the one-pass kernel can stand in for."""

import torch

from trl_ext.fast.setup import Setup


def unusual_head(setup: Setup) -> str | None:
    """Why `one_pass_head` must be off, if it must."""
    if setup.is_sharded:
        return "FSDP or DeepSpeed manages the weights"
    head = setup.model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return "the head is not a plain linear layer"
    if any(parameter.requires_grad for parameter in head.parameters()):
        return "the head is being trained"
    if setup.has_entropy_bonus:
        return "the entropy bonus needs a gradient through the entropy"
    if getattr(setup.model.config, "final_logit_softcapping", None):
        return "the model soft-caps its logits"
    if setup.has_aux_loss:
        return "the router's auxiliary loss comes with TRL's head"
    return None
