"""Every form of gradient, each a thin layer over `linearize`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..common.api import Compilable, home_of
from ..common.dtype import float32
from ..common.parameter import Parameter
from ..common.tensor import Tensor, wrap
from ..engine.autodiff import pull_back, recording, watch
from ..engine.capture.convert import convert
from ..engine.capture.state import read, substituted
from ..engine.capture.tracing import signature
from ..engine.capture.trees import children, leaves, map_leaves, with_leaves
from ..engine.ir.attribution import attributed_to, new_call
from ..engine.ir.graph import Value
from ..engine.ir.origin import user_line
from ..engine.ir.primitives.elementwise import cast
from ..engine.ir.primitives.markers import StopGradient
from ..engine.ir.primitives.shape import broadcast, full, or_zeros, reshape, zeros_like
from ..engine.ir.types import FLOAT32, ShapeError
from ._base import lift, op

__all__ = ["GradOperation", "grad", "jvp", "stop_gradient", "value_and_grad", "vjp"]

Pullback = Callable[[Any], tuple[tuple[Any, ...], Any]]

_is_differentiated = ContextVar("is_differentiated", default=False)


def linearize(function: Callable[..., Any], inputs: Sequence[Any], weights: Any = ()) -> tuple[Any, Pullback]:
    """Call `function(*inputs)`. Gives its result, and a function from the result's cotangent (None for ones)
    to the gradients of the inputs and of the weights, nested as those are. A frozen weight's is zero, and that
    of a 16-bit one with a master is float32."""
    with recording() as tape, ExitStack() as stack:
        stack.callback(_is_differentiated.reset, _is_differentiated.set(True))
        # A Parameter stays the same reference, since the function may write to it or reach it another way.
        aliases = {leaf: watch(read(leaf)) for leaf in leaves((inputs, weights), Parameter)}
        for parameter, alias in aliases.items():
            stack.enter_context(substituted(parameter, alias))
        watched = map_leaves(lambda leaf: leaf if leaf in aliases else wrap(watch(read(leaf))), tuple(inputs))
        by = [read(leaf) for leaf in leaves((watched, weights))]
        result = map_leaves(lambda leaf: wrap(read(leaf)), convert(function)(*watched))
    outputs = list(map(read, leaves(result)))
    is_frozen = [False] * len(leaves(watched))
    is_frozen += [isinstance(weight, Parameter) and not weight.requires_grad for weight in leaves(weights)]
    masters = {alias for weight, alias in aliases.items() if _trains_in_float32(weight)}

    def pullback(sens: Any) -> tuple[tuple[Any, ...], Any]:
        with attributed_to(new_call("grad").with_tags(backward=True)):
            found = pull_back(tape, outputs, fit_cotangents(result, sens, "'sens'", fill=1), by, masters)
            kept = [None if frozen else each for each, frozen in zip(found, is_frozen, strict=True)]
            gradients = [
                wrap(cast(each, FLOAT32) if value in masters else each)
                for each, value in zip(or_zeros(kept, by), by, strict=True)
            ]
        return with_leaves((watched, weights), gradients)

    return result, pullback


def _trains_in_float32(weight: Parameter) -> bool:
    return weight.dtype is float32 or (weight.itemsize == 2 and weight._master is not None)


def fit_cotangents(tree: Any, given: Any, what: str, fill: float = 0) -> list[Value]:
    """A cotangent for each tensor in `tree`, of its type, from what the user gave."""
    if isinstance(tree, Tensor):
        return [_fit(read(tree), given, what, fill)]
    if (items := children(tree)) is None or not leaves(tree):
        return []
    items = list(items)
    parts = [None] * len(items) if given is None else list(children(given) or [given])
    if len(parts) != len(items):
        file, line = user_line()
        raise TypeError(f"{file}:{line}: {what} should have {len(items)} members, but has {len(parts)}")
    return [
        term
        for item, part in zip(items, parts, strict=True)
        for term in fit_cotangents(item, part, what, fill)
    ]


def _fit(value: Value, given: Any, what: str, fill: float) -> Value:
    if given is None:
        return full(value.type, fill)
    if isinstance(given, tuple | list) and leaves(given):
        if len(given) > 1:
            file, line = user_line()
            raise TypeError(f"{file}:{line}: {what} should be one tensor, but has {len(given)} members")
        (given,) = given
    term = cast(read(Tensor(given)), value.dtype)
    if term.type.size == 1:
        return broadcast(reshape(term, ()), value.shape)
    if term.shape != value.shape:
        file, line = user_line()
        raise ShapeError(f"{file}:{line}: {what} has shape {term.shape}, but should have shape {value.shape}")
    return term


@op
def stop_gradient(value: Any) -> Any:
    """The same tensors, through which no gradient flows."""
    return map_leaves(lambda leaf: lift(StopGradient(), leaf), value)


@contextmanager
def no_grad() -> Iterator[None]:
    """A block or decorator for code that no gradient is taken of. Nothing is recorded there in any case."""
    if _is_differentiated.get():
        raise NotImplementedError(
            "_no_grad can't be used inside a function whose gradient is taken. Pass the block's results "
            "through ops.stop_gradient instead."
        )
    yield


class _Gradient(Compilable):
    """A function's gradient, computed by `form(function, weights, args, kwargs)`."""

    def __init__(self, form: Callable[..., Any], function: Callable[..., Any], weights: Any) -> None:
        for weight in children(weights) or () if not isinstance(weights, Parameter | None) else ():
            if not isinstance(weight, Parameter):
                raise TypeError(f"the weights to differentiate by should be Parameters, but got {weight!r}")
        self._form, self._function = form, function
        self._weights = tuple(weights) if isinstance(weights, list) else weights
        owner, key = home_of(function)
        self._place = owner, (key, form, signature(self._weights))

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        return self._form(convert(self._function), self._weights, args, kwargs)

    def _home(self) -> tuple[Any, Hashable]:
        return self._place

    def _known_parameters(self) -> list[Parameter]:
        own = self._function._known_parameters() if isinstance(self._function, Compilable) else ()
        return leaves([self._weights, *own], Parameter)

    def _always_compiles(self) -> bool:
        return isinstance(self._function, Compilable) and self._function._always_compiles()


def _check_function(op_name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"For '{op_name}', the first argument must be a 'Function' or 'Cell', but got {function!r}"
        )


_MISSING: Any = object()


@dataclass(frozen=True)
class GradOperation:
    """`GradOperation(...)(net, weights)` is a function that gives gradients of `net`'s output.

    They are by its first input, by all of them (`get_all`), by `weights` (`get_by_list`), or with both flags
    the pair of those. With `sens_param`, the last argument is the output's cotangent; by default that is ones.
    """

    get_all: bool = False
    get_by_list: bool = False
    sens_param: bool = False

    def __post_init__(self) -> None:
        for name, flag in vars(self).items():
            if not isinstance(flag, bool):
                raise TypeError(
                    f"For 'GradOperation', the '{name}' should be bool, but got {type(flag).__name__}"
                )

    def __call__(self, fn: Callable[..., Any] = _MISSING, weights: Any = None) -> Callable[..., Any]:
        if fn is _MISSING:
            raise TypeError(
                "'GradOperation' requires a forward network or function as an input, while the input is empty."
            )
        _check_function("GradOperation", fn)
        return _Gradient(
            _OperationForm(self), fn, (() if weights is None else weights) if self.get_by_list else ()
        )


@dataclass(frozen=True)
class _OperationForm:
    flags: GradOperation

    def __call__(
        self, function: Callable[..., Any], weights: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        flags, sens = self.flags, None
        if flags.sens_param:
            if not args and "sens" not in kwargs:
                raise TypeError(
                    "For 'GradOperation', with 'sens_param' the last argument is the output's gradient"
                )
            args, sens = (args, kwargs.pop("sens")) if "sens" in kwargs else (args[:-1], args[-1])
        count = len(args) if flags.get_all else 0 if flags.get_by_list else 1
        _, pullback = linearize(
            lambda *first: function(*first, *args[count:], **kwargs), args[:count], weights
        )
        by_inputs, by_weights = pullback(sens)
        if flags.get_all:
            by_tensors = tuple(gradient for gradient in by_inputs if leaves(gradient))
            return (by_tensors, by_weights) if flags.get_by_list else by_tensors
        if flags.get_by_list:
            return by_weights
        return by_inputs[0] if leaves(by_inputs) else ()


@dataclass(frozen=True)
class _PositionForm:
    positions: int | tuple[int, ...] | None
    has_aux: bool
    with_value: bool
    sens_param: bool = False

    def __call__(
        self, function: Callable[..., Any], weights: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        args, sens = (args[:-1], args[-1]) if self.sens_param else (args, None)
        positions = (self.positions,) if isinstance(self.positions, int) else self.positions or ()
        if positions and max(positions) >= len(args):
            raise IndexError(f"'grad_position' is {self.positions}, but the call has {len(args)} arguments")

        def of_chosen(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            result = function(*(replaced.get(place, arg) for place, arg in enumerate(args)), **kwargs)
            return _detach_aux(result) if self.has_aux else result

        result, pullback = linearize(of_chosen, [args[place] for place in positions], weights)
        by_inputs, by_weights = pullback(sens)
        by_chosen = by_inputs[0] if len(positions) == 1 else by_inputs
        gradients = by_chosen if weights is None else (by_chosen, by_weights) if positions else by_weights
        if self.with_value:
            return result, gradients
        return (gradients, result[1:]) if self.has_aux else gradients


def _detach_aux(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) < 2:
        raise ValueError(
            "with has_aux=True, the function should return its loss and at least one more result"
        )
    return (result[0], *stop_gradient(result[1:]))


def _by_position(
    name: str, fn: Callable[..., Any], positions: Any, weights: Any, **flags: bool
) -> Callable[..., Any]:
    _check_function(name, fn)
    if positions is None and weights is None:
        raise ValueError(f"For '{name}', 'grad_position' and 'weights' can't both be None")
    for place in positions if isinstance(positions, tuple) else () if positions is None else (positions,):
        if isinstance(place, bool) or not isinstance(place, int):
            raise TypeError(
                f"For '{name}', 'grad_position' should be an int or a tuple of them, but got {positions!r}"
            )
        if place < 0:
            raise ValueError(f"For '{name}', 'grad_position' should not be negative, but got {positions!r}")
    return _Gradient(_PositionForm(positions, **flags), fn, weights)


def grad(
    fn: Callable[..., Any],
    grad_position: Any = 0,
    weights: Any = None,
    has_aux: bool = False,
    *,
    sens_param: bool = False,
) -> Callable[..., Any]:
    """The gradient of `fn` by the inputs at `grad_position`, by `weights`, or the pair of those.

    With `has_aux` only the first result is differentiated, and the others are returned after the gradient.
    With `sens_param`, the last argument is the result's cotangent.
    """
    flags = {"has_aux": has_aux, "with_value": False, "sens_param": sens_param}
    return _by_position("grad", fn, grad_position, weights, **flags)


def value_and_grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the function gives `(fn's result, the gradient)`."""
    return _by_position("value_and_grad", fn, grad_position, weights, has_aux=has_aux, with_value=True)


def vjp(fn: Callable[..., Any], *inputs: Any, weights: Any = None, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn`'s result, and a function from its cotangent to the inputs'; with `has_aux`, also its other results."""
    _check_function("vjp", fn)
    result, pullback = linearize(fn, inputs, weights)
    main = _detach_aux(result)[0] if has_aux else result

    def gradients(*cotangents: Any) -> Any:
        sens = cotangents[0] if len(cotangents) == 1 else cotangents
        by_inputs, by_weights = pullback((sens, *map_leaves(lambda _: 0, result[1:])) if has_aux else sens)
        return by_inputs if weights is None else (by_inputs, by_weights)

    return (main, gradients, _aux(result)) if has_aux else (main, gradients)


def _aux(result: Sequence[Any]) -> Any:
    return result[1] if len(result) == 2 else tuple(result[1:])


def tensors_of(op_name: str, name: str, given: Any) -> tuple[Any, ...]:
    """An argument that is a tensor or several, as a tuple."""
    if not leaves(given):
        raise TypeError(f"For '{op_name}', '{name}' should be a Tensor or a tuple of them, but got {given!r}")
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def jvp(fn: Callable[..., Any], inputs: Any, v: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn`'s result and its derivative in the direction `v`; with `has_aux`, also its other results."""
    _check_function("jvp", fn)
    inputs, v = tensors_of("jvp", "inputs", inputs), tensors_of("jvp", "v", v)
    result, gradients, *aux = vjp(fn, *inputs, has_aux=has_aux)
    # The gradient is linear in the cotangent, so its own gradient by that is the forward derivative.
    _, transposed = linearize(gradients, [map_leaves(lambda leaf: lift(zeros_like, leaf), result)])
    (tangent,), _ = transposed(v)
    return (result, tangent, *aux)
