"""Counts of work, which hold on any device. The tests hold each count to its limit."""
