"""Stored `training_args.bin` files pickle `GRPOConfig` under this module's name, so `torch.load` must find it here."""

from trl_ext.backend.trl_api import GRPOConfig as GRPOConfig
