"""A Tensor's in-place methods. Each is an assignment to the tensor, so it reaches a view's base and a Parameter."""

from typing import Any

from ..engine.ir.builder import current_builder
from ..engine.ir.origin import user_line
from . import dtype as dtypes


def assigned(target: Any, result: Any, name: str) -> Any:
    """Write the result of the method `name` to the tensor that it was computed from, if it fits."""
    where = "{}:{}: For '{}', ".format
    if result.shape != target.shape:
        raise ValueError(
            f"{where(*user_line(), name)}a result of shape {result.shape} doesn't fit {target.shape}"
        )
    if result.dtype in dtypes.float_type and target.dtype not in dtypes.float_type:
        raise TypeError(
            f"{where(*user_line(), name)}a tensor of {target.dtype} can't hold a result of floats"
        )
    target[...] = result
    return target


class _InPlace:
    """Becomes, under each name that a class gives it, the in-place form of the method without the underscore."""

    def __set_name__(self, owner: type, name: str) -> None:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return assigned(self, getattr(self, name[:-1])(*args, **kwargs), name)

        setattr(owner, name, method)


_in_place: Any = _InPlace()


def _drawn(like: Any, generator: None, is_normal: bool) -> Any:
    """Standard normal or uniform numbers. A Parameter's are an initializer's, so that all ranks draw the same."""
    from ..ops.function.random import rand_like, randn_like
    from .initializer import Normal, Uniform, initializer

    refuse_generator(generator)
    dtype = dtypes.float64 if like.itemsize == 8 else dtypes.float32
    if (like if like._base is None else like._base)._persistent and current_builder() is None:
        values = initializer(Normal(1.0) if is_normal else Uniform(0.5), like.shape, dtype)
        return values if is_normal else (values + 0.5) % 1
    return (randn_like if is_normal else rand_like)(like, dtype=dtype)


def refuse_generator(generator: None) -> None:
    if generator is not None:
        raise TypeError(
            "{}:{}: there are no Generators: leave 'generator' out, and call set_seed".format(*user_line())
        )


class InPlaceMethods:
    add_ = sub_ = mul_ = div_ = floor_divide_ = remainder_ = pow_ = neg_ = abs_ = sign_ = floor_ = _in_place
    exp_ = log_ = sqrt_ = sigmoid_ = tanh_ = clamp_ = lerp_ = addcmul_ = addcdiv_ = addmm_ = _in_place
    masked_fill_ = masked_scatter_ = index_add_ = index_fill_ = index_put_ = scatter_ = scatter_add_ = (
        _in_place
    )
    tril_ = triu_ = _in_place

    def copy_(self: Any, src: Any, non_blocking: bool = False) -> Any:
        """Take the values of `src`, broadcast to its shape and cast to its dtype."""
        self[...] = src.astype(self.dtype).copy() if isinstance(src, InPlaceMethods) else src  # type: ignore[attr-defined]
        return self

    def fill_(self, value: Any) -> Any:
        return self.copy_(value)

    def zero_(self) -> Any:
        return self.copy_(0)

    def fill_diagonal_(self: Any, fill_value: Any) -> Any:
        self.diagonal().fill_(fill_value)
        return self

    def index_copy_(self: Any, dim: int, index: Any, tensor: Any) -> Any:
        self[(slice(None),) * range(self.ndim)[dim] + (index,)] = tensor
        return self

    def normal_(self, mean: float = 0, std: float = 1, *, generator: None = None) -> Any:
        return assigned(self, _drawn(self, generator, True) * std + mean, "normal_")

    def uniform_(self, from_: float = 0, to: float = 1, *, generator: None = None) -> Any:
        return assigned(self, _drawn(self, generator, False) * (to - from_) + from_, "uniform_")

    def exponential_(self, lambd: float = 1, *, generator: None = None) -> Any:
        return assigned(self, (-_drawn(self, generator, False)).log1p() / -lambd, "exponential_")

    def bernoulli_(self, p: Any = 0.5, *, generator: None = None) -> Any:
        return self.copy_(_drawn(self, generator, False) < p)
