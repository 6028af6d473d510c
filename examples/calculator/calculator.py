"""The agent's one tool. The model sees its name, its type hints and its docstring."""


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)  # the arguments are the model's, and a text times a number would be a very long text
