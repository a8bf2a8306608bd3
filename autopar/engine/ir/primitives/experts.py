"""The experts of a mixture of experts: gated MLPs, of which each token passes through those that it chose.

The operands are `x [*tokens, width]`, each token's `choices [*tokens, k]` of distinct experts, their `shares
[*tokens, k]` in its result, and the stacked weights `gate` and `up [experts, hidden, width]` and `down [experts,
width, hidden]`. A choice out of bounds adds nothing, which is how a rank that holds some experts ignores the others.

No token is dropped, so one rank may get them all. That is why the three matmuls are one primitive, whose gradient
computes the hidden layer again: nothing whose size depends on the routing outlives a kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..builder import bind
from ..factors import Dimensions, Exchange, FactorRule, LocalShard, Pair, Peers, Transfer
from ..graph import Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import FLOAT32, ShapeError, TensorType, accumulator, is_float, region_shape
from . import expert_kernels
from .collective import AllGather, ReduceScatter
from .contraction import contract
from .elementwise import cast
from .expert_kernels import ACTIVATIONS, Array, ArrayLibrary, NumpyLibrary
from .indexing import Scatter
from .shape import or_zeros, reshape
from .token_exchange import CombineTokens, DispatchTokens

WEIGHTS = range(3, 6)
"""The positions of the stacked weights among the operands. All others have a row for each token."""
IMBALANCE = 1.1
"""The tokens that the busiest rank's experts are expected to get, as a multiple of their even share."""
_WEIGHT_FACTORS = [["experts", "hidden", None], ["experts", "hidden", None], ["experts", None, "hidden"]]


@dataclass(frozen=True)
class ExpertsBase(Primitive):
    """What `Experts` and its gradient share."""

    activation: str

    kernel: ClassVar[Callable[..., None]]
    token_results: ClassVar[int]
    """How many of the first results have a row for each token. The others are stacked like the weights."""

    @property
    def matmuls(self) -> int:
        """The number of matmuls for each token and choice."""
        raise NotImplementedError

    def fill(self, library: ArrayLibrary, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """Compute the results into contiguous arrays."""
        tokens = math.prod(operands[0].shape[:-1])
        for result in results:
            result[...] = 0
        matrices = [x if at in WEIGHTS else x.reshape(tokens, x.shape[-1]) for at, x in enumerate(operands)]
        totals = [x.reshape(tokens, x.shape[-1]) for x in results[: self.token_results]]
        totals += results[self.token_results :]
        with np.errstate(all="ignore"):
            for block in expert_kernels.blocks(library, matrices[1], len(operands[WEIGHTS.start])):
                type(self).kernel(library, self.activation, block, matrices, totals)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types = self.result_types(*(TensorType(x.shape, x.dtype) for x in operands))
        results = tuple(np.empty(type.shape, type.dtype) for type in types)
        self.fill(NumpyLibrary(), operands, results)
        return results

    def factors(self, *operands: TensorType) -> FactorRule:
        rows: Dimensions = [*range(operands[0].ndim - 1), None]
        inputs = [rows, rows, rows, *_WEIGHT_FACTORS, rows][: len(operands)]
        outputs = [*[rows] * self.token_results, *_WEIGHT_FACTORS][: len(self.result_types(*operands))]
        experts = FactorRule(inputs, outputs).dimensions("experts")
        # A mesh axis that shards both the tokens and the experts is expert parallelism.
        return FactorRule(inputs, outputs, pairs=[Pair(axis, experts) for axis in range(len(rows) - 1)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        if shard.peers:
            return self._among(shard.peers, operands)
        return self._with_experts(_experts_of(shard), *operands)

    def _with_experts(self, own: range, x: Value, choices: Value, *others: Value) -> Sequence[Value]:
        return bind(self, [x, choices - own.start if own.start else choices, *others])

    def _among(self, peers: Peers, operands: Sequence[Value]) -> Sequence[Value]:
        """Send each token to its experts' ranks, and add up what they send back."""
        x, choices, shares, gate, up, down, *cotangents = operands
        sizes = tuple(math.prod(region_shape(shard.inputs[0][:-1])) for shard in peers.shards)
        ranks, experts = (peers.group, peers.rank, sizes), tuple(map(_experts_of, peers.shards))
        all_choices, all_shares = (AllGather(*ranks)(_as_matrix(each)) for each in (choices, shares))
        rows, *d_rows = (
            DispatchTokens(*ranks, experts)(_as_matrix(each), all_choices) for each in (x, *cotangents)
        )
        terms, *others = self._with_experts(
            experts[peers.position], rows, all_choices, all_shares, gate, up, down, *d_rows
        )
        if cotangents:
            others[0] = reshape(ReduceScatter(*ranks)(others[0]), shares.shape)
        return [reshape(CombineTokens(*ranks, experts)(terms, all_choices), x.shape), *others]

    def exchange(self, ranks: int, *shards: TensorType) -> Exchange:
        """The messages are those of nearly even routing, and the memory that of any."""
        x, _, shares, gate, _, _, *cotangents = shards
        top_k, own = shares.shape[-1], gate.shape[0]
        # The chance that a token's choices all miss a given rank.
        missing = math.prod(max(0, 1 - own / max(own, own * ranks - taken)) for taken in range(top_k))
        copies = min(1, IMBALANCE * (1 - missing))  # of each token, for each rank
        calls = 2 + len(cotangents)
        transfers = (
            Transfer("all-to-all", round((ranks - 1) * copies * x.nbytes), calls),
            Transfer("all-to-all", (ranks - 1) * shares.nbytes, calls),
        )
        # The collectives' buffers have room for all the group's tokens. So may one side of the messages in flight,
        # while the other has at most `top_k` copies of this rank's.
        whole = (calls + 1) * ranks * x.nbytes + calls * ranks * shares.nbytes
        copied = round((4 * calls + 3) * ranks * copies * x.nbytes)
        return Exchange(transfers, whole + (min(top_k, ranks) + 1) * x.nbytes, copied, 3 * calls + 3 * ranks)

    def flops(self, *operands: TensorType) -> int:
        return 2 * self.matmuls * operands[1].size * math.prod(operands[WEIGHTS.start].shape[1:])


@dataclass(frozen=True)
class Experts(ExpertsBase):
    """For each token, the sum over its choices of `share * down @ (activation(gate @ x) * (up @ x))`."""

    kernel = expert_kernels.forward
    token_results = 1

    @property
    def matmuls(self) -> int:
        return 3

    def infer(
        self, x: TensorType, choices: TensorType, shares: TensorType, *weights: TensorType
    ) -> TensorType:
        gate, up, down = weights
        if not is_float(x.dtype) or {each.dtype for each in weights} != {x.dtype}:
            raise TypeError(
                f"the input and the experts' weights should be floats alike, but got {x} and {gate}"
            )
        if choices.dtype.kind != "i" or shares != TensorType(choices.shape, accumulator(x.dtype)):
            raise TypeError(f"choices {choices} and shares {shares} don't suit an input {x}")
        experts, hidden, width = gate.shape
        if x.shape != (*choices.shape[:-1], width) or up != gate or down.shape != (experts, width, hidden):
            raise ShapeError(
                f"an input {x} doesn't suit choices {choices} and weights {gate}, {up} and {down}"
            )
        return x

    def pull_back(self, backward: Backward) -> Cotangents:
        weights = [backward.inputs[at] for at in WEIGHTS if backward.wanted[at]]
        is_wide = any(weight in backward.weights for weight in weights)
        dtype = None if not weights else FLOAT32 if is_wide else weights[0].dtype
        operands = [*backward.inputs, *or_zeros(backward.cotangents, backward.outputs)]
        d_x, d_shares, *d_weights = bind(ExpertsGrad(self.activation, dtype), operands)
        for at, d_weight in enumerate(d_weights):
            d_weights[at] = cast(d_weight, backward.cotangent_dtype(operands[WEIGHTS[at]]))
        found = [d_x, None, d_shares, *d_weights]
        return found + [None] * (len(backward.inputs) - len(found))

    def densely(self, x: Value, choices: Value, shares: Value, *weights: Value) -> list[Value]:
        """The same result from every expert on every token, in primitives that have gradients of any order."""
        gate, up, down = weights
        rows, choices, shares = map(_as_matrix, (x, choices, shares))
        by_expert = cast(Scatter(gate.shape[0], batch=1)(shares, choices), x.dtype)
        gates, ups = (contract("tw,ehw->teh", rows, weight) for weight in (gate, up))
        hidden = (
            ACTIVATIONS[self.activation].function(gates) * ups * reshape(by_expert, (*by_expert.shape, 1))
        )
        return [reshape(contract("teh,ewh->tw", hidden, down), x.shape)]


@dataclass(frozen=True)
class ExpertsGrad(ExpertsBase):
    """The VJP of `Experts`, whose cotangent is the last operand: the cotangents of `x`, the shares and the weights."""

    weight_dtype: np.dtype | None
    """That of the weights' cotangents. None if they aren't wanted."""

    kernel = expert_kernels.backward
    token_results = 2

    @property
    def matmuls(self) -> int:
        return 5 if self.weight_dtype is None else 8

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        x, _, shares, *weights, _ = operands
        if self.weight_dtype is None:
            return x, shares
        return x, shares, *(TensorType(weight.shape, self.weight_dtype) for weight in weights)

    def pull_back(self, backward: Backward) -> Cotangents:
        def densely(*operands: Value) -> list[Value]:
            *inputs, d_y = operands
            places = [0, 2, *WEIGHTS][: len(backward.outputs)]
            wanted = [at in places for at in range(len(inputs))]
            found = or_zeros(
                backward.through(Experts(self.activation).densely, inputs, [d_y], wanted), inputs
            )
            return [cast(found[at], like.dtype) for at, like in zip(places, backward.outputs, strict=True)]

        return backward.through(densely, backward.inputs, backward.cotangents, backward.wanted)


def _experts_of(shard: LocalShard) -> range:
    return shard.inputs[WEIGHTS.start][0]


def _as_matrix(x: Value) -> Value:
    """A row for each token."""
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
