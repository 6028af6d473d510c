"""Every use of TRL's internals. Only this package and `trl_ext.trainer` import TRL."""
