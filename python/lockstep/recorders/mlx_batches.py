"""Follows the sequences of mlx-lm's batches, which join and leave between the model's calls."""

from typing import Any

import mlx.core as mx
import numpy as np

from lockstep.batch import Batch
from lockstep.caches import Lines


def batch_cache_in(cache: Any) -> Any:
    """The last layer's that holds all the keys of several sequences, or None."""
    layers = [one for one in cache or () if getattr(one, "left_padding", None) is not None]
    whole = [one for one in layers if type(one).__name__ == "BatchKVCache"]
    if layers and not whole:
        raise ValueError("lockstep.record takes mlx-lm's batches only if a layer sees all tokens")
    return whole[-1] if whole else None


class MlxBatches:
    """Caches are merged, cut and copied, so a sequence is known by its latest cached key."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.lines = batch, Lines()
        self.sequences: dict[tuple[int, bytes], list[int]] = {}
        self.right_padding: Any = None

    @staticmethod
    def _mark_of(cache: Any, line: int, length: int) -> tuple[int, bytes]:
        key = cache.keys[line, :, cache.left_padding[line].item() + length - 1]
        return length, np.array(key.astype(mx.float32)).tobytes()

    def start_step(self, ids: Any, cache: Any) -> None:
        cached, padding = np.array(cache.offset), cache._right_padding
        if padding is not None and padding is self.right_padding:
            raise ValueError("lockstep.record needs prompts that fit mlx-lm's prefill_step_size")
        self.right_padding = padding
        columns = np.arange(ids.shape[1])
        ends = ids.shape[1] - (0 * cached if padding is None else np.array(padding))
        is_real = (columns >= -cached[:, None]) & (columns < ends[:, None])
        sources: list[int | None] = []
        for line, length in enumerate(cached):
            alike = self.sequences.get(self._mark_of(cache, line, length), []) if length > 0 else []
            # Sequences that are equal so far have the same mark.
            sources.append(next((one for one in alike if one not in sources), [*alike, None][0]))
        self.batch.lines = self.lines
        self.batch.start_lines(ids, is_real, np.maximum(cached, 0), sources)

    def finish_step(self, cache: Any) -> None:
        for line, key in enumerate(self.batch.keys):
            if self.batch.is_real[line].any():
                mark = self._mark_of(cache, line, self.batch.dump.lengths[key])
                self.sequences.setdefault(mark, []).append(key)
