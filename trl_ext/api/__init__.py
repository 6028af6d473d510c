"""What a plugin sees and implements: the hooks, the `Run`, and the records that hooks receive."""
