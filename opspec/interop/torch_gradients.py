"""Put a call into autograd's graph. Where there is no gradient, the backward pass fails and says why."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from opspec.errors import ArgumentError, Error
from opspec.interop import backward, routing, torch_source
from opspec.runtime.arrays.library import stream_handle
from opspec.runtime.arrays.torch_arrays import TORCH
from opspec.runtime.arrays.torch_seeds import TensorKey
from opspec.runtime.arrays.view import HOST
from opspec.runtime.call.checks import match_shapes
from opspec.runtime.call.runner import Runner, as_result, as_tuple, naming
from opspec.spec import gradients
from opspec.spec.arguments import Seed
from opspec.spec.declaration import GRAD

_MUTABLE = (list, np.ndarray)
_ADVICE = " Detach it, use torch.no_grad(), or wrap the op in a torch.autograd.Function of your own."


def are_needed(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419 (quicker)


def no_tangents(name: str) -> ArgumentError:
    return ArgumentError(f"{name} has no forward-mode derivative, so no tangent can pass through it. Pass the primal.")


def call(runner: Runner, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
    """Run a call in which some tensor requires grad."""
    op = runner.op
    if torch._C._are_functorch_transforms_active():
        raise ArgumentError(f"{op.name}: the transforms of torch.func cannot follow an op. Use torch.autograd.")
    found = [
        (name, index if isinstance(arguments[name], list | tuple) else None, item)
        for name in op.tensors
        for index, item in enumerate(as_tuple(arguments[name]))
        if getattr(item, "requires_grad", False)
    ]
    link, sources = _link(runner, tuple((name, index) for name, index, _ in found)), [item for *_, item in found]
    if out is not None or op.updated(arguments):
        return _call_that_overwrites(link, arguments, sources, out, stream)
    result = link.apply(tuple(arguments[name] for name in op.inputs), stream, *sources)
    if launcher := torch_source.guarded(op, arguments, link.apply):
        runner.launchers.promote(launcher)
    return result


class _Link:
    """What is the same for all calls in which the same inputs, or items of a list, require grad."""

    def __init__(self, runner: Runner, sources: tuple[tuple[str, int | None], ...]) -> None:
        self.runner, self.sources, op = runner, sources, runner.op
        self.wanted = [name for name, _ in sources]
        self.obstacle = backward.obstacle(op, [], self.wanted)
        forward = op if self.obstacle else gradients.saving(op)
        self.forward = torch_source.positional(backward.runner_of(runner, forward))
        self.results, self.names = tuple(forward.outputs), (*op.inputs, *forward.outputs)
        self.apply = functools.partial(_apply if forward is op else _apply_and_drop_saved, self)
        self.seeds: list[int] = []
        if self.obstacle is None:
            self.form = form = backward.form_for(op, self.wanted)
            self.backward = torch_source.positional(backward.runner_of(runner, form))
            self.taken = {name: form.tensors[GRAD + name].optional for name in gradients.differentiable_outputs(op)}
            self.has_implied = bool(gradients.implied_inputs(op))
            # Places among the forward's inputs and results, of what the backward takes.
            kept = {name: place for place, name in enumerate(self.names) if name in form.inputs}
            self.arrays = {name: place for name, place in kept.items() if name in form.tensors}
            self.constants = {name: place for name, place in kept.items() if name not in form.tensors}
            self.seeds = [place for name, place in kept.items() if isinstance(form.inputs[name], Seed)]


_link = functools.cache(_Link)


class _Op(torch.autograd.Function):
    """The saved arrays are results too, so that a second derivative cannot bypass them unnoticed."""

    @staticmethod
    def forward(context: Any, link: _Link, inputs: tuple[Any, ...], stream: Any, *sources: Any) -> Any:
        context.link, context.shapes = link, [source.shape for source in sources]
        for place in link.seeds:
            if inputs[place] is None:
                inputs = (*inputs[:place], _draw_key(sources[0], stream), *inputs[place + 1 :])
        results = link.forward(*inputs, stream)
        if link.obstacle is None:
            _keep(context, link, (*inputs, *results) if type(results) is tuple else (*inputs, results))
        return results

    @staticmethod
    def backward(context: Any, *incoming: Any) -> tuple[Any, ...]:
        link, op = context.link, context.link.runner.op
        present = {name: grad for name, grad in zip(link.results, incoming, strict=True) if grad is not None}
        if not present:
            return (None,) * (3 + len(link.sources))
        if link.obstacle:
            failure = _refuse(next(iter(present.values())), link.obstacle + _ADVICE, False)
            return None, None, None, *(failure.expand(shape) for shape in context.shapes)
        returned = _run_backward(context, link, present)
        found = [  # autograd itself casts each to its input's dtype
            backward.shaped_like(returned[GRAD + name], op.tensors[name], shape)
            if item is None
            else returned[GRAD + name][item]
            for (name, item), shape in zip(link.sources, context.shapes, strict=True)
        ]
        for name in present:
            if name not in link.taken and name not in op.saved:
                # A compiled graph passes zeros for an output that the loss does not use, and those do no harm.
                nothing = _refuse(present[name], backward.unfollowed(op, name) + _ADVICE, True)
                found = [gradient + nothing for gradient in found]
        return None, None, None, *found

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise no_tangents(context.link.runner.op.name)


# Function.apply is a Python wrapper around this one. It serves torch.func, and takes as long as a launch.
_apply: Callable[..., Any] = super(torch.autograd.Function, _Op).apply


def _apply_and_drop_saved(link: _Link, *arguments: Any) -> Any:
    results, count = _apply(link, *arguments), len(link.runner.op.outputs)
    return results[0] if count == 1 else results[:count]


def _draw_key(like: Any, stream: Any) -> Any:
    """The key that `seed=None` would get, drawn here so that the backward can have it too."""
    if like.is_meta:
        return TensorKey.draw(like.device)
    device = TORCH.device(like)
    handle = 0 if device == HOST else TORCH.current_stream(device) if stream is None else stream_handle(stream)
    return TORCH.draw_key(device, handle)


def _keep(context: Any, link: _Link, known: tuple[Any, ...]) -> None:
    """Tensors go to save_for_backward and nowhere else, so that checkpointing and offloading can free them."""
    op = link.runner.op
    arrays = [known[place] for place in link.arrays.values()]
    if op.list_input in link.arrays:  # its items go last
        place = list(link.arrays).index(op.list_input)
        if isinstance(items := arrays[place], list | tuple):
            arrays[place] = None
            arrays += items
    context.save_for_backward(*[a if a is None or isinstance(a, torch.Tensor) else _copied(a) for a in arrays])
    context.set_materialize_grads(False)
    context.constants = {  # the caller may change a list of numbers, or an array of no axes, before the backward pass
        name: copy.deepcopy(known[place]) if isinstance(known[place], _MUTABLE) else known[place]
        for name, place in link.constants.items()
    }
    if link.has_implied:
        context.constants |= backward.implied_arguments(op, dict(zip(link.names, known, strict=True)))
    if len(op.outputs) > 1:
        context.layouts = [(result.shape, result.dtype) for result in known[len(op.inputs) :]]


def _copied(array: Any) -> torch.Tensor:
    """Autograd would not notice if another library's array changed before the backward pass."""
    return torch.as_tensor(array).clone()


def _run_backward(context: Any, link: _Link, present: Mapping[str, Any]) -> dict[str, Any]:
    tensors = context.saved_tensors
    arguments = context.constants | dict(zip(link.arrays, tensors, strict=False))
    if items := tensors[len(link.arrays) :]:
        arguments[link.runner.op.list_input] = items
    for name, is_optional in link.taken.items():
        arguments[GRAD + name] = present.get(name)
        if name not in present and not is_optional:
            shape, dtype = context.layouts[link.results.index(name)]
            arguments[GRAD + name] = next(iter(present.values())).new_zeros(shape, dtype=dtype)
    results = link.backward(*[arguments[name] for name in link.form.inputs], None)
    return dict(zip(link.form.outputs, as_tuple(results), strict=True))


def _call_that_overwrites(link: _Link, arguments: Mapping[str, Any], sources: list[Any], out: Any, stream: Any) -> Any:
    runner, op = link.runner, link.runner.op
    updated = op.updated(arguments)
    targets = routing.torch_tensors([*(arguments[name] for name in updated), *as_tuple(out)])
    if any(tensor.requires_grad and tensor.is_leaf for tensor in targets):
        raise ArgumentError(f"{op.name} would overwrite a leaf tensor that requires grad. Use torch.no_grad().")
    args, kwargs = op.as_passed(arguments)
    obstacle, arrays = backward.obstacle(op, updated, link.wanted), routing.arrays_of(op, arguments, out)
    other = "stream=" if stream is not None else None
    if len(routing.torch_tensors(arrays)) < len(arrays):
        other = "arrays that are not torch's"
    if obstacle is None and other is None:
        with naming(op.name):
            match_shapes(op, arguments, out)
        results = as_tuple(runner.call(*args, **kwargs))
        return as_result(dict(enumerate(t.copy_(result) for t, result in zip(as_tuple(out), results, strict=True))))
    with torch.no_grad():
        result = runner.call(*args, **kwargs, **{op.out_keyword: out}, stream=stream)
    reason = obstacle or f"{op.name} was given both out= and {other}, so no gradient can pass through that call."
    for tensor in routing.torch_tensors([*as_tuple(result), *(arguments[name] for name in updated)]):
        if tensor.is_floating_point():
            _Overwritten.apply(tensor, reason, *(source for source in sources if source is not tensor))
    return result


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Any, reason: str, *sources: Any) -> Any:
        context.reason, context.shapes = reason, [tensor.shape for tensor in (result, *sources)]
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        failure = _refuse(gradient, context.reason + _ADVICE, False)
        first, *others = (failure.expand(shape) for shape in context.shapes)
        return first, None, *others


# An op, so that torch.compile can trace a backward pass that may never be run.
@torch.library.custom_op(
    "opspec::refuse_gradient",
    mutates_args=(),
    schema="(Tensor gradient, str reason, bool unless_zero) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _refuse(gradient: Any, reason: str, unless_zero: bool) -> Any:
    if not unless_zero or gradient.float().any():
        raise Error(reason)
    return gradient.new_zeros((), dtype=torch.float32)


_refuse.register_fake(lambda gradient, reason, unless_zero: gradient.new_empty((), dtype=torch.float32))
