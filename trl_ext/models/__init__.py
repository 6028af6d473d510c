"""Forward passes of the policy, and of the auxiliary models that plugins use."""
