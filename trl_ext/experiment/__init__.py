"""Runs recipes over seeds, each in a process of its own, and keeps the finished runs."""
