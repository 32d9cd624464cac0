"""The attention mask of a flat row, as blocks for the CPU kernels and as tiles for FlexAttention."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

# Segments shorter than this share a kernel call under a mask; a call costs about as much as the waste.
_BLOCK_TOKENS = 128
# A CPU compiles a 16-bit product for each new shape, which takes ten times as long as running it, and
# keeps the code. Blocks are padded to a multiple of this, so that there are few shapes.
_BLOCK_ALIGNMENT = 32
TILE_SIZE = 128  # FlexAttention's


class Block(NamedTuple):
    """Adjacent segments that one kernel call serves."""

    start: int
    size: int
    rows: int  # it holds this many whole documents of one length; 0 if it is anything else
    prefix: int  # the block that all its segments also attend to, or -1
    prefix_size: int

    @property
    def length(self) -> int:
        """The length of each of its rows."""
        return self.size // (self.rows or 1)

    @property
    def queries(self) -> int:
        """The query count of a row. It includes padding, as `keys` does."""
        return self.length + -self.length % _BLOCK_ALIGNMENT

    @property
    def keys(self) -> int:
        return self.queries + self.prefix_size + -self.prefix_size % _BLOCK_ALIGNMENT


class BlockIndices(NamedTuple):
    """Rows of a [T × key heads, ...] tensor: for each block, [its rows, key heads, queries or keys]."""

    queries: torch.Tensor
    keys: torch.Tensor  # the prefix's, then the block's own
    outputs: torch.Tensor  # the index of each row of the tensor in `queries`
    query_sizes: list[int]
    key_sizes: list[int]


class Segments:
    """A row's segments. A token sees the earlier tokens of its own segment, and all of its parent's."""

    def __init__(self, lengths: np.ndarray, parents: np.ndarray, positions: torch.Tensor) -> None:
        self.lengths, self.parents, self.positions = lengths, parents, positions
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}  # built once for all layers
        self._block_indices: dict[int, BlockIndices] = {}
        self._tile_masks: dict[int | None, BlockMask] = {}

    def append_padding(self, tokens: int) -> "Segments":
        """Returns a copy with one more document of `tokens` tokens at the end."""
        positions = torch.nn.functional.pad(self.positions, (0, tokens))
        return Segments(np.append(self.lengths, tokens), np.append(self.parents, -1), positions)

    def get_visibility_rule(self, window: int | None) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """Returns the mask as a function of the indices of a query and a key."""
        segment, parent, position = self._token_tables

        def is_visible(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            visible_keys = (key <= query) & (
                (segment[key] == segment[query]) | (segment[key] == parent[query])
            )
            return (
                visible_keys if window is None else visible_keys & (position[query] - position[key] < window)
            )

        return is_visible

    @cached_property
    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        block_by_segment: dict[int, int] = {}
        prefixes = set(self.parents.tolist())
        start, is_closed = 0, True
        for index, (length, parent) in enumerate(
            zip(self.lengths.tolist(), self.parents.tolist(), strict=True)
        ):
            prefix, is_prefix = block_by_segment.get(parent, -1), index in prefixes
            last = blocks[-1] if not (is_closed or is_prefix) and blocks[-1].prefix == prefix else None
            if last and last.rows and last.size == last.rows * length:
                blocks[-1] = last._replace(size=last.size + length, rows=last.rows + 1)
            elif last and last.size + length <= _BLOCK_TOKENS:
                blocks[-1] = last._replace(size=last.size + length, rows=0)
            else:
                blocks.append(
                    Block(start, length, int(prefix < 0), prefix, 0 if prefix < 0 else blocks[prefix].size)
                )
            if is_prefix:
                block_by_segment[index] = len(blocks) - 1
            start, is_closed = start + length, is_prefix
        return blocks

    def get_block_indices(self, key_heads: int) -> BlockIndices:
        """Returns the gather indices. Padding repeats a row's last token, so no NaN passes between blocks."""
        if key_heads not in self._block_indices:
            heads, queries, keys, is_unpadded = np.arange(key_heads)[:, None], [], [], []
            for block in self.blocks:
                shifts = block.length * np.arange(block.rows or 1)[:, None, None]
                block_tokens, visible_keys = (
                    (tokens + shifts) * key_heads + heads for tokens in self._get_token_indices(block)
                )
                queries.append(block_tokens.ravel())
                keys.append(visible_keys.ravel())
                is_unpadded.append(
                    np.broadcast_to(np.arange(block.queries) < block.length, block_tokens.shape).ravel()
                )
            all_queries, unpadded_indices = np.concatenate(queries), np.concatenate(is_unpadded).nonzero()[0]
            outputs, device = np.empty_like(unpadded_indices), self.positions.device
            outputs[all_queries[unpadded_indices]] = unpadded_indices
            self._block_indices[key_heads] = BlockIndices(
                copy_to_device(all_queries, device),
                copy_to_device(np.concatenate(keys), device),
                copy_to_device(outputs, device),
                [len(part) for part in queries],
                [len(part) for part in keys],
            )
        return self._block_indices[key_heads]

    def get_block_mask(self, index: int, window: int | None) -> torch.Tensor | None:
        """Returns the [queries, keys] mask of each row of a block, or None if it is the causal mask."""
        block = self.blocks[index]
        if block.rows and (window is None or block.length <= window):
            return None
        if (index, window) not in self._masks:
            queries, keys = map(self._copy_as_int32, self._get_token_indices(block))
            mask = self.get_visibility_rule(window)(queries[:, None], keys[None, :])
            mask[:, block.prefix_size + block.length :] = False
            self._masks[index, window] = mask
        return self._masks[index, window]

    def get_block_bias(
        self, index: int, window: int | None, repeats: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Returns the mask as 0 or -inf to add to the scores, with each query's row `repeats` times."""
        if (key := (index, window, repeats, dtype)) not in self._masks:
            block, mask = self.blocks[index], self.get_block_mask(index, window)
            shape = block.queries, block.keys
            bias = self.positions.new_full(shape, -torch.inf, dtype=dtype)
            bias = bias.triu_(1) if mask is None else bias.masked_fill_(mask, 0)
            self._masks[key] = bias[:, None].expand(-1, repeats, -1).flatten(0, 1)
        return self._masks[key]

    def get_tile_mask(self, window: int | None) -> BlockMask:
        """Returns FlexAttention's mask: the tiles that hold a visible pair, computed on the host."""
        if window not in self._tile_masks:
            ends = np.cumsum(self.lengths)
            spans = [
                slice(a, b)
                for a, b in zip((ends - self.lengths) // TILE_SIZE, -(-ends // TILE_SIZE), strict=True)
            ]
            tiles = np.zeros((spans[-1].stop,) * 2, bool)
            for span, parent in zip(spans, self.parents.tolist(), strict=True):
                tiles[span, span] = True
                if parent >= 0:
                    tiles[span, spans[parent]] = True
            tiles = np.tril(tiles)
            is_visible = self.get_visibility_rule(window)
            # `BlockMask.from_kv_blocks` would transpose the lists on the device, and synchronize.
            lists: dict[str, Any] = {}
            for side, matrix in {"kv": tiles, "q": tiles.T}.items():
                lists[f"{side}_num_blocks"] = self._copy_as_int32(matrix.sum(1))[None, None]
                lists[f"{side}_indices"] = self._copy_as_int32(np.argsort(~matrix, axis=1, kind="stable"))[
                    None, None
                ]
                lists[f"full_{side}_num_blocks"] = lists[f"full_{side}_indices"] = None
            self._tile_masks[window] = BlockMask(
                seq_lengths=(int(ends[-1]),) * 2,
                BLOCK_SIZE=(TILE_SIZE, TILE_SIZE),
                mask_mod=lambda batch, head, query, key: is_visible(query, key),
                **lists,
            )
        return self._tile_masks[window]

    @cached_property
    def _token_tables(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        # The fused kernel looks up whole tiles, so the row ends in a segment of padding.
        row = self.append_padding(-len(self.positions) % TILE_SIZE)
        segment = self._copy_as_int32(np.repeat(np.arange(len(row.lengths)), row.lengths))
        return segment, self._copy_as_int32(np.repeat(row.parents, row.lengths)), row.positions

    def _get_token_indices(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the queries and of the keys of a block's first row, with padding."""
        block_tokens = block.start + np.arange(block.keys).clip(max=block.length - 1)
        prefix = self.blocks[block.prefix].start + np.arange(block.prefix_size)
        return block_tokens[: block.queries], np.concatenate([prefix, block_tokens])[: block.keys]

    def _copy_as_int32(self, values: np.ndarray) -> torch.Tensor:
        return copy_to_device(values.astype(np.int32, order="C"), self.positions.device)


def copy_to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns `values` on `device`, without waiting for the work queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
