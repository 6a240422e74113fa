"""What a fine-tune or a LoRA shares with its base model, and another model does not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Not the input channels, which inpainting variants widen, nor the sample size, which fine-tunes change.
_SIZE_KEYS = (
    "out_channels", "block_out_channels", "layers_per_block", "cross_attention_dim", "attention_head_dim",
    "num_attention_heads", "num_layers", "num_single_layers", "joint_attention_dim", "dim", "n_layers", "ffn_dim",
)  # fmt: skip


class Architecture(NamedTuple):
    """A network's class, and the sizes in its config."""

    network: str
    sizes: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, network: str, config: Mapping[str, Any]) -> Architecture:
        sizes = ((key, config[key]) for key in sorted(_SIZE_KEYS) if config.get(key) is not None)
        return cls(network, tuple((key, str(list(size) if isinstance(size, tuple) else size)) for key, size in sizes))

    def difference(self, other: Architecture) -> str | None:
        """The first way in which `other` differs, in words."""
        if self.network != other.network:
            return f"a {self.network}, not a {other.network}"
        theirs = dict(other.sizes)
        different = (f"{key} {size}, not {theirs[key]}" for key, size in self.sizes if theirs.get(key, size) != size)
        return next(different, None)
