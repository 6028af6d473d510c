"""Plugins that replace GRPO's clipped policy loss."""
