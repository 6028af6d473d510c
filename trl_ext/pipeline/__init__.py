"""Turns prompts into rollouts with advantages, by calling the plugins' hooks. Nothing here needs a model or TRL."""
