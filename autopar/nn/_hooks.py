"""Functions of the user's that a Cell calls around its `construct`, and with its gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..engine.capture.convert import convert
from ..engine.ir.builder import current_builder
from ..ops.own_gradient import HookBackward, refuse_in_graph

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


@dataclass(eq=False)
class _Hook:
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False

    def __call__(self, cell: Any, args: Arguments, kwargs: Keywords, *result: Any) -> Any:
        return convert(self.function)(cell, args, *[kwargs] * self.with_kwargs, *result)


@dataclass(eq=False)
class HookHandle:
    """`remove()`, or the end of a `with`, takes a hook off its Cell."""

    _cell: Any
    _kind: str
    _hook: _Hook

    def remove(self) -> None:
        kept = tuple(hook for hook in getattr(self._cell, self._kind) if hook is not self._hook)
        setattr(self._cell, self._kind, kept)

    def __enter__(self) -> "HookHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Hooks:
    """A Cell's hooks. Forward hooks are part of its graph, which is built anew when one comes or goes."""

    _pre_hooks: tuple[_Hook, ...] = ()
    _forward_hooks: tuple[_Hook, ...] = ()
    _backward_hooks: tuple[_Hook, ...] = ()

    def _construct(self, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def _register(self, kind: str, hook: _Hook, prepend: bool = False) -> HookHandle:
        if not callable(hook.function):
            raise TypeError(f"a hook should be a function, but got {hook.function!r}")
        others = getattr(self, kind)
        setattr(self, kind, (hook, *others) if prepend else (*others, hook))
        return HookHandle(self, kind, hook)

    def register_forward_pre_hook(
        self, hook_fn: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook_fn(cell, args)` before `construct`. It may return other arguments.

        With `with_kwargs` it also takes the keywords, and returns None or `(args, kwargs)`.
        """
        return self._register("_pre_hooks", _Hook(hook_fn, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook_fn: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Call `hook_fn(cell, args, result)` after `construct`. It may return another result.

        With `with_kwargs` the keywords come before the result. With `always_call` it is also called, with None,
        when `construct` raises.
        """
        return self._register("_forward_hooks", _Hook(hook_fn, with_kwargs, always_call), prepend)

    def register_backward_hook(self, hook_fn: Callable[..., Any]) -> HookHandle:
        """In pynative mode, call `hook_fn(cell, grad_input, grad_output)` with the gradients of the Cell's inputs
        and outputs. It may return others for the inputs."""
        return self._register("_backward_hooks", _Hook(hook_fn))

    def _construct_with_hooks(self, args: Arguments, kwargs: Keywords) -> Any:
        for hook in self._pre_hooks:
            given = hook(self, args, kwargs)
            if given is not None and hook.with_kwargs:
                args, kwargs = given
            elif given is not None:
                args = given if isinstance(given, tuple) else (given,)
        is_watched = self._backward_hooks and current_builder()
        try:
            result = self._construct_watched(args, kwargs) if is_watched else self._construct(args, kwargs)
        except Exception:
            for hook in self._forward_hooks:
                if hook.always_call:
                    hook(self, args, kwargs, None)
            raise
        for hook in self._forward_hooks:
            given = hook(self, args, kwargs, result)
            result = result if given is None else given
        return result

    def _construct_watched(self, args: Arguments, kwargs: Keywords) -> Any:
        refuse_in_graph("A Cell's backward hook")
        arrived: list[Any] = []

        def leaving(gradients: Any) -> Any:
            for hook in self._backward_hooks:
                replaced = hook.function(self, gradients, arrived[-1])
                gradients = gradients if replaced is None else replaced
            return gradients

        passed = HookBackward(leaving)(*args)
        result = self._construct((passed,) if len(args) == 1 else passed, kwargs)
        return HookBackward(arrived.append)(*result if isinstance(result, tuple) else [result])
