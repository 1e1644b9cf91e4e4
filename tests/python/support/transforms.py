"""PyTorch's transforms, each as a function of an op and its inputs."""

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from samples import gradients


def squared(function):
    return lambda *inputs: (function(*inputs) + 0.5).square().sum()


def positions(inputs):
    return tuple(range(len(inputs)))


def batched(inputs):
    return [torch.stack([value, value * 0.9]) for value in inputs]


def tangents(inputs):
    return tuple(value.flip(0) * 0.3 + 0.1 if value.dim() else value * 0.5 for value in inputs)


def inference_mode(function, inputs):
    with torch.inference_mode():
        return function(*(value.clone() for value in inputs))


def second_derivatives(function, inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    first = torch.autograd.grad(squared(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)


def forward_mode(function, inputs):
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, inputs, tangents(inputs))
        return tuple(forward_ad.unpack_dual(function(*duals)))


def forward_over_backward(function, inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    result = function(*leaves)
    with forward_ad.dual_level():
        grad_output = forward_ad.make_dual(torch.ones_like(result), result.detach())
        return [
            forward_ad.unpack_dual(g).tangent
            for g in torch.autograd.grad(result, leaves, grad_output)
        ]


def vectorised_jacobian(function, inputs):
    return torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True)


def vmap_of_autograd_grad(function, inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    result = function(*leaves)
    grad_output = torch.stack([torch.ones_like(result), result.detach()])
    return torch.vmap(lambda g: torch.autograd.grad(result, leaves, g))(grad_output)


def func_grad(function, inputs):
    return torch.func.grad(squared(function), positions(inputs))(*inputs)


def func_vmap(function, inputs):
    return torch.vmap(function)(*batched(inputs))


def backward_through_vmap(function, inputs):
    return gradients(torch.vmap(function), batched(inputs))


def func_jvp(function, inputs):
    return torch.func.jvp(function, tuple(inputs), tangents(inputs))


def vmap_of_jvp(function, inputs):
    return torch.vmap(lambda *x: torch.func.jvp(function, x, tangents(x)))(*batched(inputs))


def hessian(function, inputs):
    return torch.func.hessian(squared(function))(*inputs)


def func_vjp(function, inputs):
    result, backward = torch.func.vjp(function, *inputs)
    return backward(result + 1)


def per_sample_gradients(function, inputs):
    """Only the first input is mapped, and every input gets a gradient for each sample."""
    mapped = torch.vmap(lambda first: func_grad(function, [first, *inputs[1:]]), in_dims=-1)
    return mapped(torch.stack([inputs[0], inputs[0] * 0.9], -1))


def vmap_of_rows(function, inputs):
    """One call serves the batch, since the scalars are shared."""
    rows = [k for k, value in enumerate(inputs) if value.dim()]

    def of_last(last):
        given = [last if k == rows[-1] else value for k, value in enumerate(inputs)]
        return function(*given), torch.func.grad(squared(function), tuple(rows))(*given)

    return torch.vmap(torch.vmap(of_last))(batched(batched([inputs[rows[-1]]]))[0])


def grad_of_jvp(function, inputs):
    return func_grad(lambda *x: func_jvp(function, x)[1], inputs)


def jvp_of_jvp(function, inputs):
    return func_jvp(lambda *x: func_jvp(function, x)[1], inputs)


def grad_of_vjp(function, inputs):
    """The inner transform has ended by the time that its backward pass runs."""
    return func_grad(lambda *x: func_vjp(function, x)[0], inputs)


def third_derivatives(function, inputs):
    return func_grad(lambda *x: grad_of_vjp(function, x)[0] / 100, inputs)


def checkpointed(function, inputs):
    checkpoint = torch.utils.checkpoint.checkpoint
    return gradients(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs)


TRANSFORMS = [
    inference_mode,
    second_derivatives,
    forward_mode,
    forward_over_backward,
    vectorised_jacobian,
    vmap_of_autograd_grad,
    func_grad,
    func_vmap,
    backward_through_vmap,
    func_jvp,
    vmap_of_jvp,
    hessian,
    func_vjp,
    per_sample_gradients,
    vmap_of_rows,
    grad_of_jvp,
    jvp_of_jvp,
    grad_of_vjp,
    third_derivatives,
    checkpointed,
]
