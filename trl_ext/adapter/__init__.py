"""Joins the engine to a trainer. All of it works through `protocol`, which `backend` implements for TRL."""
