"""The layers of a `Llama`: attention, the gated MLP, and the block that holds both."""

from collections.abc import Collection
from dataclasses import dataclass

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from ._parts import activation_named, dense
from .positions import Positions
from .rotary import Rotary, Rotation


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """An RMSNorm that multiplies by `1 + gamma`."""

    def __init__(self, width: int, epsilon: float, dtype: Type) -> None:
        super().__init__(width, epsilon, "zeros", dtype)

    def construct(self, x: Tensor) -> Tensor:
        wide = float32 if x.itemsize < 4 else x.dtype  # 16 bits would round a small gamma away
        return ops.rms_norm(x.astype(wide), 1 + self.gamma.astype(wide), self.eps)[0].astype(x.dtype)


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """The settings that all blocks of a model share. `Llama` describes them."""

    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    epsilon: float
    activation: str
    biases: Collection[str]
    fused: bool
    qk_norm: bool
    output_norms: bool
    zero_centered_norms: bool
    attention_scale: float | None
    attention_softcap: float | None
    attention_dropout: float
    dropout: float
    output_gain: float
    dtype: Type

    def norm(self, width: int) -> nn.RMSNorm:
        kind = ZeroCenteredRMSNorm if self.zero_centered_norms else nn.RMSNorm
        return kind(width, self.epsilon, dtype=self.dtype)

    def from_residual(self, name: str, outputs: int) -> nn.Dense:
        return dense(self.width, outputs, self.dtype, has_bias=name in self.biases)

    def to_residual(self, name: str, inputs: int) -> nn.Dense:
        return dense(inputs, self.width, self.dtype, self.output_gain, has_bias=name in self.biases)


class GroupedQueryAttention(nn.Cell):
    """Grouped-query attention (GQA): neighbouring query heads share a head of keys and values."""

    def __init__(self, config: BlockConfig, window: int | None, rotary: Rotary | None) -> None:
        super().__init__()
        self.kv_heads, self.head_width, self.is_fused = config.kv_heads, config.head_width, config.fused
        self.window, self.rotary, self.dropout = window, rotary, config.attention_dropout
        self.scale, self.softcap = config.attention_scale, config.attention_softcap
        own, shared = config.heads * config.head_width, config.kv_heads * config.head_width
        self.widths = own, shared, shared
        if config.fused:
            self.query_key_value = config.from_residual("query", sum(self.widths))
        else:
            self.query, self.key, self.value = map(
                config.from_residual, ("query", "key", "value"), self.widths
            )
        self.output = config.to_residual("output", own)
        self.query_norm = config.norm(config.head_width) if config.qk_norm else None
        self.key_norm = config.norm(config.head_width) if config.qk_norm else None

    def by_head(self, x: Tensor, norm: nn.Cell | None = None, rotation: Rotation | None = None) -> Tensor:
        """A projection as attention takes it: `[batch, kv_heads, heads of the group, length, head_width]`."""
        batch, length, width = x.shape
        group = width // (self.kv_heads * self.head_width)
        x = x.reshape(batch, length, self.kv_heads, group, self.head_width)
        x = (x if norm is None else norm(x)).transpose(0, 2, 3, 1, 4)
        return x if rotation is None else rotation.apply(x)

    def construct(self, x: Tensor, positions: Positions, rotation: Rotation | None) -> Tensor:
        if self.is_fused:
            projections = iter(ops.split(self.query_key_value(x), self.widths, -1))
        else:
            projections = (layer(x) for layer in (self.query, self.key, self.value))
        query = self.by_head(next(projections), self.query_norm, rotation)
        key = self.by_head(next(projections), self.key_norm, rotation)
        value = self.by_head(next(projections))
        mixed = positions.attend(self, query, key, value, self.dropout, self.window, self.scale, self.softcap)
        return self.output(mixed.transpose(0, 3, 1, 2, 4).reshape(*x.shape[:2], -1))


class GatedMLP(nn.Cell):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.is_fused = config.fused
        if config.fused:
            self.gate_up = config.from_residual("gate", 2 * config.mlp_width)
        else:
            self.gate, self.up = (config.from_residual(name, config.mlp_width) for name in ("gate", "up"))
        self.activation = activation_named(config.activation)
        self.down = config.to_residual("down", config.mlp_width)

    def construct(self, x: Tensor) -> Tensor:
        if self.is_fused:
            gate, up = ops.chunk(self.gate_up(x), 2, -1)
            return self.down(self.activation(gate) * up)
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Cell):
    """A pre-norm transformer block."""

    def __init__(self, config: BlockConfig, attention: GroupedQueryAttention, mlp: nn.Cell) -> None:
        super().__init__()
        self.attention_norm = config.norm(config.width)
        self.attention = attention
        self.attention_output_norm = config.norm(config.width) if config.output_norms else None
        self.mlp_norm = config.norm(config.width)
        self.mlp = mlp
        self.mlp_output_norm = config.norm(config.width) if config.output_norms else None
        self.dropout = nn.Dropout(p=config.dropout) if config.dropout else None

    def added(self, x: Tensor, branch: Tensor, norm: nn.Cell | None) -> Tensor:
        branch = branch if norm is None else norm(branch)
        return x + (branch if self.dropout is None else self.dropout(branch))

    def attended(self, x: Tensor, positions: Positions, rotation: Rotation | None) -> Tensor:
        branch = self.attention(self.attention_norm(x), positions, rotation)
        return self.added(x, branch, self.attention_output_norm)

    def construct(self, x: Tensor, positions: Positions, rotation: Rotation | None) -> Tensor:
        x = self.attended(x, positions, rotation)
        return self.added(x, self.mlp(self.mlp_norm(x)), self.mlp_output_norm)


class SparseBlock(Block):
    """A block whose MLP is a mixture of experts. It gives their load too."""

    def construct(  # type: ignore[override]
        self, x: Tensor, positions: Positions, rotation: Rotation | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x = self.attended(x, positions, rotation)
        branch, load = self.mlp(self.mlp_norm(x), mask)
        return self.added(x, branch, self.mlp_output_norm), load
