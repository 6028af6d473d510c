"""Compares a kernel with a float64 formula, on a GPU if there is one."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape, dtype=torch.float32, seed=0):
    """Never contiguous, if it has two dimensions."""
    values = torch.randn(*reversed(shape), 2, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)
    return values[..., 0].permute(*reversed(range(len(shape))))


def assert_agrees(kernel, formula, *arguments, tolerance=2e-5, gradient_tolerance=None):
    """In the outputs, and in the gradient of every argument for which the formula has one."""

    def run(function, dtype):
        floats = [isinstance(a, torch.Tensor) and a.is_floating_point() for a in arguments]
        inputs = [
            a.detach().to(dtype or a.dtype).requires_grad_() if f else a for a, f in zip(arguments, floats, strict=True)
        ]
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        (outputs[0] * random(*outputs[0].shape or (1,), seed=9)).sum().backward()
        return outputs, [a.grad for a, f in zip(inputs, floats, strict=True) if f]

    (outputs, gradients), (wanted, wanted_gradients) = run(kernel, None), run(formula, torch.float64)
    assert [g is None for g in gradients] == [g is None for g in wanted_gradients]
    pairs = [(a, b, tolerance) for a, b in zip(outputs, wanted, strict=True)]
    pairs += [
        (a, b, gradient_tolerance or tolerance)
        for a, b in zip(gradients, wanted_gradients, strict=True)
        if b is not None
    ]
    for actual, expected, limit in pairs:
        assert (actual.double() - expected).norm() <= limit * expected.norm()
