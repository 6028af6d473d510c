"""Joins the engine to TRL. This is the only code that touches TRL's private names; `seams` lists them."""
