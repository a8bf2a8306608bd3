"""A Tensor's operators and methods, each of which is a function of `autopar.ops` or a line of them."""

import functools
import importlib
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..engine.capture.errors import refusal
from ..engine.capture.operators import branch_on, deliberate
from ..engine.capture.state import is_number
from . import dtype as dtypes
from .in_place import InPlaceMethods


@functools.cache
def _function(path: str) -> Callable[..., Any]:
    # Looked up late, because the functions are themselves written in terms of Tensor.
    module, name = f"..ops.function.{path}".rsplit(".", 1)
    return getattr(importlib.import_module(module, __package__), name)


def _method(path: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _function(path)(self, *args, **kwargs)


def _is_float(number: Any) -> bool:
    return isinstance(number, float) or getattr(number, "dtype", None) in dtypes.float_type


def _refuse_negative_power() -> None:
    raise deliberate(refusal("this power of ints is a float only on some paths. Make its base a float."))


def _as_python_computes(path: str, operands: Sequence[Any]) -> list[Any]:
    """Numbers, some of them decided by tensors, in the type in which Python would apply the operator."""
    if path.startswith("bitwise"):
        return list(operands)
    is_reciprocal = path == "pow" and isinstance(operands[1], int) and operands[1] < 0
    if path == "pow" and not is_reciprocal and not any(map(_is_float, operands)):
        branch_on(operands[1] < 0, _refuse_negative_power, lambda: None)
    least = dtypes.float32 if path == "div" or is_reciprocal else dtypes.int64
    return [x.astype(least) if isinstance(x, TensorMethods) and not _is_float(x) else x for x in operands]


def _arithmetic(path: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if not all(map(is_number, operands)):
            return _function(path)(*operands)
        result = _function(path)(*_as_python_computes(path, operands))
        result._is_number = True
        return result

    return apply


def _operator(path: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The methods for a tensor on the left and on the right."""
    apply = _arithmetic(path)
    return apply, lambda self, other: apply(other, self)


def _equality(name: str) -> Callable[..., Any]:
    def method(self: Any, other: object) -> Any:
        comparable = TensorMethods | numbers.Number | np.generic | np.ndarray | list | tuple
        return _arithmetic(name)(self, other) if isinstance(other, comparable) else NotImplemented

    return method


def _spread(name: str) -> Callable[..., Any]:
    """A method that takes its function's last argument, a tuple, spread out or as one."""

    def method(self: Any, *items: Any, **named: Any) -> Any:
        given = (*items, *named.values())
        is_one = len(given) == 1 and isinstance(given[0], tuple | list | None)
        return _function(name)(self, given[0] if is_one else given)

    return method


def _extreme(name: str) -> Callable[..., Any]:
    """`max` or `min`. `(dim, keepdim)` gives values and indices; NumPy's keywords give only the values."""

    def method(self: Any, *args: Any, return_indices: bool | None = None, **kwargs: Any) -> Any:
        if return_indices is None:
            dim = args[0] if args else kwargs.get("dim")
            return_indices = isinstance(dim, numbers.Integral) and kwargs.keys() <= {"dim", "keepdim"}
        return _function(name if return_indices else f"a{name}")(self, *args, **kwargs)

    return method


def _dispersion(name: str, correction: int) -> Callable[..., Any]:
    """`var` or `std`, as `(axis, ddof, keepdims)` or as `(dim, *, correction, keepdim)`, with its own default."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 2 and "ddof" not in kwargs and kwargs.keys() & {"dim", "correction", "keepdim"}:
            kwargs["ddof"] = kwargs.pop("correction", correction)
        return _function(name)(self, *args, **kwargs)

    return method


def _names_dim_first(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call has the form `(dim, index, ...)`, and not `(indices, ...)`."""
    return isinstance(args[0], numbers.Integral) if args else kwargs.keys() >= {"dim", "index"}


def _conversion(dtype: dtypes.Type) -> Callable[..., Any]:
    return lambda self: self.to(dtype)


class _Namesake:
    """Becomes, under each name that a class gives it, the function of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, _method(name))


_namesake: Any = _Namesake()


class TensorMethods(InPlaceMethods):
    """There are no in-place operators: `x += 1` gives a new tensor, as MindSpore's does on a CPU."""

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")
    __floordiv__, __rfloordiv__ = _operator("floor_div")
    __mod__, __rmod__ = _operator("floor_mod")
    __pow__, __rpow__ = _operator("pow")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _arithmetic("less"), _arithmetic("greater")
    __le__, __ge__ = _arithmetic("less_equal"), _arithmetic("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __abs__, __invert__ = _arithmetic("neg"), _arithmetic("abs"), _method("bitwise_not")
    __getitem__, __setitem__ = _method("subscript.getitem"), _method("subscript.setitem")

    add = sub = subtract = mul = multiply = div = divide = floor_divide = remainder = fmod = pow = _namesake
    neg = negative = abs = absolute = sign = square = sqrt = rsqrt = reciprocal = inv = lerp = _namesake
    exp = expm1 = log = log1p = log2 = log10 = erf = erfc = sigmoid = softmax = log_softmax = _namesake
    sin = cos = tan = asin = acos = atan = atan2 = sinh = cosh = tanh = asinh = acosh = atanh = _namesake
    floor = ceil = trunc = round = clamp = maximum = minimum = nan_to_num = masked_fill = _namesake
    eq = equal = ne = not_equal = lt = less = le = less_equal = gt = greater = ge = greater_equal = _namesake
    logical_and = logical_or = logical_xor = logical_not = bitwise_and = bitwise_or = bitwise_xor = _namesake
    isnan = isinf = isfinite = isclose = approximate_equal = _namesake
    mean = prod = amax = amin = argmax = argmin = all = any = norm = logsumexp = _namesake
    cumsum = cumprod = count_nonzero = argsort = topk = matmul = mm = bmm = dot = outer = _namesake
    ravel = squeeze = unsqueeze = expand_dims = swapaxes = movedim = moveaxis = broadcast_to = _namesake
    narrow = split = chunk = tensor_split = unbind = flip = reverse = roll = tril = triu = diag = _namesake
    gather_nd = gather_elements = index_select = take = repeat_interleave = scatter = _namesake
    nonzero = masked_select = unsorted_segment_min = unsorted_segment_max = multinomial = _namesake
    bitwise_not = hardshrink = bernoulli = random_categorical = _namesake
    addcmul = addcdiv = addmm = addmv = addr = addbmm = baddbmm = ger = inner = cross = _namesake
    arccos = arcsin = arctan = arctan2 = arccosh = arcsinh = arctanh = deg2rad = rad2deg = sinc = _namesake
    frac = logit = xlogy = logaddexp = logaddexp2 = hypot = fmax = fmin = true_divide = heaviside = _namesake
    copysign = signbit = isposinf = isneginf = invert = bitwise_left_shift = bitwise_right_shift = _namesake
    aminmax = nansum = nanmean = cummax = cummin = bincount = argwhere = diff = is_floating_point = _namesake
    hsplit = vsplit = dsplit = fliplr = flipud = rot90 = swapdims = diagflat = reverse_sequence = _namesake
    index_fill = select_scatter = slice_scatter = fold = unfold = _namesake

    max, min = _extreme("max"), _extreme("min")
    var, std = _dispersion("var", correction=1), _dispersion("std", correction=0)
    reshape, view, permute = _spread("reshape"), _spread("array.view"), _spread("transpose")
    expand, tile = _spread("broadcast_to"), _spread("tile")
    scatter_sub = _method("tensor_scatter_sub")
    scatter_mul, scatter_div = _method("tensor_scatter_mul"), _method("tensor_scatter_div")
    scatter_min, scatter_max = _method("tensor_scatter_min"), _method("tensor_scatter_max")
    T = property(_method("transpose"))
    mT = property(lambda self: self.swapaxes(-1, -2))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return _function("cast")(self, dtype)

    def to(self: Any, dtype: Any, non_blocking: bool = False, copy: bool = False) -> Any:
        """Itself if it has that dtype, so that a write to the result lands."""
        return self if dtype is self.dtype and not (copy or self._is_number) else self.astype(dtype)

    def transpose(self: Any, *axes: Any, **named: Any) -> Any:
        """Two axes are swapped. Anything else is the order of all axes, as in `permute`."""
        if len(axes) + len(named) == 2:
            return self.swapaxes(*axes, **{key.replace("dim", "axis"): axis for key, axis in named.items()})
        return self.permute(*axes, **named)

    def t(self: Any) -> Any:
        if self.ndim > 2:
            raise ValueError(f"For 't', shape {self.shape} has more than 2 dimensions: use swapaxes or mT")
        return self.T

    def repeat(self: Any, *counts: Any, repeats: Any = None) -> Any:
        """`tile`, with a count for each axis at least. `repeat_interleave` repeats each element."""
        counts = counts if repeats is None else (repeats,)
        if np.size(counts) < self.ndim:
            raise ValueError(f"For 'repeat', give a count for each axis of shape {self.shape}, not {counts}")
        return self.tile(*counts)

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """Both `gather(dim, index)`, which is `gather_elements`, and `gather(indices, axis, batch_dims)`."""
        name = "gather_elements" if _names_dim_first(args, kwargs) else "gather"
        return _function(name)(self, *args, **kwargs)

    def scatter_add(self, *args: Any, **kwargs: Any) -> Any:
        """Both `scatter_add(dim, index, src)` and `scatter_add(indices, updates)`."""
        name = "scattering.add_elements" if _names_dim_first(args, kwargs) else "tensor_scatter_add"
        return _function(name)(self, *args, **kwargs)

    def sort(self, *args: Any, stable: bool = True, **kwargs: Any) -> Any:
        """It is always stable."""
        return _function("sort")(self, *args, **kwargs)

    def median(self: Any, *args: Any, **kwargs: Any) -> Any:
        """With no arguments, that of all elements. Else the values and positions along an axis."""
        found = _function("median")(self if args or kwargs else self.ravel(), *args, **kwargs)
        return found if args or kwargs else found[0]

    def index_add(self, *args: Any, **kwargs: Any) -> Any:
        """Both `index_add(dim, index, source)` and `index_add(indices, y, axis)`, of a copy."""
        if _names_dim_first(args, kwargs):
            return _function("replacing.with_index_added")(self, *args, **kwargs)
        return _function("index_add")(_function("identity")(self), *args, **kwargs)

    def index_put(self: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
        return _function("replacing.index_put")(self, indices, values, accumulate)

    def masked_scatter(self: Any, mask: Any, source: Any) -> Any:
        return _function("replacing.masked_scatter")(self, mask, source)

    def select(self: Any, dim: Any, index: Any) -> Any:
        """Both `select(dim, index)`, which is a view, and `select(condition, y)`."""
        if isinstance(dim, TensorMethods):
            return self.where(dim, index)
        return self[(slice(None),) * range(self.ndim)[dim] + (index,)]

    def allclose(self: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        return bool(self.isclose(other, *args, **kwargs).all())

    def type(self: Any, dtype: Any = None) -> Any:
        return str(self.dtype) if dtype is None else self.to(dtype)

    def top_k(self, k: int, sorted: bool = True) -> Any:
        return _function("topk")(self, k)

    def sum(self, axis: Any = None, dtype: Any = None, *args: Any, initial: Any = None, **kwargs: Any) -> Any:
        """Both `sum(axis, dtype, keepdims)` and `sum(dim, keepdim)`."""
        dtype, args = (None, (dtype, *args)) if isinstance(dtype, bool) else (dtype, args)
        total = _function("sum")(self, kwargs.pop("dim", axis), *args, dtype=dtype, **kwargs)
        return total if initial is None else (total + initial).astype(total.dtype)

    def ptp(self, *args: Any, **kwargs: Any) -> Any:
        return self.amax(*args, **kwargs) - self.amin(*args, **kwargs)

    def clip(self: Any, xmin: Any = None, xmax: Any = None, dtype: Any = None, **bounds: Any) -> Any:
        clipped = self.clamp(**{"min": xmin, "max": xmax, **bounds})
        return clipped if dtype is None else clipped.astype(dtype)

    def where(self, condition: Any, y: Any) -> Any:
        return _function("where")(condition, self, y)

    def flatten(self, order: Any = "C", *args: int, **kwargs: int) -> Any:
        """Both `flatten(order)` and `flatten(start_dim, end_dim)`. By default it merges every axis."""
        order, args = (order, args) if isinstance(order, str) else ("C", (order, *args))
        span = {"start_dim": 0, **dict(zip(("start_dim", "end_dim"), args, strict=False)), **kwargs}
        return _function("flatten")(self, order, **span)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        return _function("diagonal")(self, offset, axis1, axis2)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Any:
        sequence = self if sorter is None else self.gather(sorter)
        return _function("searchsorted")(sequence, v, side=side, out_int32=True)

    def choose(self: Any, choices: Any, mode: str = "clip") -> Any:
        """Each element from the choice that this tensor names there."""
        shape = np.broadcast_shapes(self.shape, *map(np.shape, choices))
        stacked = _function("stack")([_function("broadcast_to")(choice, shape) for choice in choices])
        places = self.clamp(0) if mode == "clip" else self
        named = _function("arange")(len(stacked)).take(places, mode=mode).broadcast_to((1, *shape))
        return stacked.gather_elements(0, named)[0]

    def resize(self: Any, *shape: Any) -> Any:
        """A tensor of any shape with these elements: as many as fit, and then zeros."""
        shape = tuple(np.ravel(shape).tolist())
        return _function("embedding_lookup")(self.ravel(), _function("arange")(math.prod(shape))).reshape(
            shape
        )

    def itemset(self: Any, *args: Any) -> Any:
        """A copy with one element replaced. One int counts through all elements."""
        *index, value = args
        place = index[0] if len(index) == 1 else tuple(index)
        changed = (self if isinstance(place, tuple) and place else self.ravel()).astype(self.dtype)
        changed[place] = value
        return changed.reshape(self.shape)

    def fill(self, value: Any) -> Any:
        """A new tensor like this one, that holds `value` everywhere."""
        return _function("full_like")(self, value)

    def expand_as(self, other: Any) -> Any:
        return self.broadcast_to(other.shape)

    def reshape_as(self, other: Any) -> Any:
        return self.reshape(other.shape)

    def view_as(self, other: Any) -> Any:
        return self.view(other.shape)

    def type_as(self, other: Any) -> Any:
        return self.to(other.dtype)

    def trace(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype=dtype)

    def new_zeros(self: Any, size: Any, dtype: Any = None) -> Any:
        return _function("creation.new_full")(self, size, 0, dtype)

    def new_ones(self: Any, size: Any, dtype: Any = None) -> Any:
        return _function("creation.new_full")(self, size, 1, dtype)

    new_empty = new_zeros

    def new_full(self: Any, size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
        return _function("creation.new_full")(self, size, fill_value, dtype)

    def is_contiguous(self: Any) -> Any:
        return _function("array.is_contiguous")(self)

    def contiguous(self: Any) -> Any:
        """Itself, unless it is a view whose elements are out of order or apart: then a copy."""
        return _function("array.contiguous")(self)

    def __pos__(self: Any) -> Any:
        return self.astype(self.dtype)

    def dim(self: Any) -> int:
        return self.ndim

    def numel(self: Any) -> int:
        return self.size

    ndimension, nelement = dim, numel

    @property
    def strides(self: Any) -> tuple[int, ...]:
        return tuple(self.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    bool, int, long = map(_conversion, (dtypes.bool_, dtypes.int32, dtypes.int64))
    half, float, double = map(_conversion, (dtypes.float16, dtypes.float32, dtypes.float64))
    bfloat16, byte, short = map(_conversion, (dtypes.bfloat16, dtypes.uint8, dtypes.int16))
