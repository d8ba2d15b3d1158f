"""One recording of a server: which requests it takes, how much, and how it ends."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.dump import Dump, PathLike
from lockstep.recorders.torch_taps import as_array
from lockstep.serving.control import Report
from lockstep.serving.observer import Observer
from lockstep.serving.passes import Asked, ForwardPass, Share
from lockstep.serving.taps import Named, RowAxes, taps_of_layers, taps_of_modules
from lockstep.serving.writer import Writer

_MOST_BYTES = 8 * 2**30
_BYTES_OF_A_FILE = 4096  # the least that it takes on a disk


@dataclass
class Options:
    requests: int | None = None  # how many to record, after which it ends by itself
    matching: str = ""  # text that a request's id must hold
    max_bytes: int | None = None
    layers_only: bool = False
    skip: Collection[str] = ()
    source: str = ""  # the model's folder, in place of the one that the server names

    def __post_init__(self) -> None:
        for name in ("requests", "max_bytes"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"'{name}' must be a whole number above 0, not {value!r}")
        for name, kind, words in (
            ("matching", str, "text"),
            ("source", str, "text"),
            ("layers_only", bool, "true or false"),
            ("skip", list | tuple, "a list"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(f"'{name}' must be {words}")


def open_dump(
    folder: PathLike, source: PathLike | None, rank: int, ranks: int, skip: Collection[str]
) -> Dump:
    if ranks == 1:
        return Dump(folder, source, skip)
    own = {f"rank{one}" for one in range(ranks)}
    if any(entry.name not in own for entry in Path(folder).glob("*")):
        raise FileExistsError(f"{folder} is not empty")
    dump = Dump(Path(folder, f"rank{rank}"), source, skip)
    dump.meta["ranks"] = ranks
    return dump


def _copy_of(tensor: Any) -> Any:
    """In the host's memory, as a server leaves little of a GPU's free."""
    values = as_array(tensor)
    return values.copy() if values.ctypes.data == tensor.data_ptr() else values


class Recording(Observer):
    """The engine's thread calls all of this. Files are written in another, which it never waits
    for until `stop`."""

    def __init__(self, dump: Dump, options: Options) -> None:
        super().__init__()
        self._options = options
        self._writer = Writer(dump)
        self._writer_works = True
        self._closing: Future[None] = Future()
        self._thread = ThreadPoolExecutor(1, "lockstep")
        # Half of the disk is left for the server's own files.
        free = shutil.disk_usage(dump.folder).free
        self._most_bytes = options.max_bytes or min(_MOST_BYTES, free // 2)
        self._ranks = dump.meta.get("ranks", 1)  # each writes about as much
        self._bytes = 0
        self._is_recorded: dict[str, bool] = {}  # by request in flight
        self._admitted = 0
        self._adapter: str | None = None
        self._left_out: Counter[str] = Counter()
        self._pass: ForwardPass | None = None
        self._picked: Any = None  # its recorded rows, to index a tensor with
        self._axes = RowAxes()
        self._wants_tensors = False

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop(str(error))
            raise

    def tap(self, model: Any) -> None:
        """A hook would miss the servers' direct calls of `forward`."""

        def keeping(find: Any) -> Any:
            return find and (lambda *seen, **named: self.keep(find(*seen, **named)))

        self._wants_tensors = True
        taps = taps_of_layers if self._options.layers_only else taps_of_modules
        for module, inputs, results in taps(model):
            self.watch(module, "forward", keeping(inputs), keeping(results))

    def _write(self, work: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                if self._writer_works:
                    work(*arguments)
            except Exception as error:
                self._writer_works = False
                self.note_failure(error)

        self._thread.submit(attempt)

    def declare(self, meta: dict[str, Any]) -> None:
        self._write(self._writer.dump.meta.update, meta)

    def admit(self, request: str, describe: Callable[[], Asked]) -> None:
        """Decides, at the first sight of a request, whether it is recorded."""
        if request in self._is_recorded:
            return
        self._is_recorded[request] = False
        if self._options.matching not in request or self._admitted == self._options.requests:
            return
        asked = describe()
        if asked.obstacle or self._adapter not in (None, asked.adapter):
            self._left_out[asked.obstacle or "with another adapter than the first"] += 1
            return
        self._is_recorded[request], self._adapter = True, asked.adapter
        self._admitted += 1
        self._write(self._writer.admit, request, asked)

    def records(self, request: str) -> bool:
        return self._is_recorded.get(request, False)

    def retire(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._is_recorded.pop(request, None)
        if self._admitted == self._options.requests and not any(self._is_recorded.values()):
            self.detach()

    def begin(
        self, tokens: Any, positions: Any, rows: Mapping[str, Iterable[int]], slots: Any
    ) -> None:
        """`tokens` may be padded. `rows` is by request, and `slots` are those that they go to."""
        if self._pass is not None and len(self._pass.rows):
            raise ValueError("a forward pass ended without sampling")
        picked = [row for request, own in rows.items() if self.records(request) for row in own]
        self._pass = ForwardPass(_copy_of(tokens), _copy_of(positions), rows=np.array(picked))
        self._pass.overwritten = () if slots is None else _copy_of(slots[slots >= 0])
        is_first_part = not picked or picked[-1] == len(picked) - 1
        self._picked = (
            slice(len(picked)) if is_first_part else torch.tensor(picked).to(tokens.device)
        )
        self._axes.start_pass(len(tokens))

    def _count(self, size: int) -> None:
        self._bytes += max(size, _BYTES_OF_A_FILE) * self._ranks
        if self._bytes > self._most_bytes:
            raise ValueError(f"the dump reached its cap of {self._most_bytes:,} bytes (max_bytes)")

    def keep(self, tensors: Named) -> None:
        if self._pass is None or not len(self._pass.rows):
            return
        for name, tensor in self._axes.rows_first(tensors):
            own = tensor[self._picked]
            self._count(own.numel() * 4)
            self._pass.tensors[name] = _copy_of(own)

    def keep_logits(self, logits: Any, rows: Iterable[int]) -> None:
        """Before the sampler changes them in place. `rows` are those that they are of."""
        if self._pass is None:
            return
        recorded = set(self._pass.rows.tolist())
        for place, row in enumerate(rows):
            if row in recorded:
                self._count(logits.shape[-1] * 4)
                self._pass.logits[row] = _copy_of(logits[place])

    def end(self, shares: list[Share]) -> None:
        done, self._pass = self._pass, None
        if done is None:
            return
        if any(share.chosen and share.rows[-1] not in done.logits for share in shares):
            raise ValueError("the server sampled from logits that Lockstep did not see")
        if shares and self._wants_tensors and not done.tensors:
            raise ValueError("no module of the model gave a tensor with a row for each token")
        done.shares = shares
        self._write(self._writer.write, done)

    def detach(self) -> None:
        if self.has_ended:
            return
        super().detach()
        self._pass = None
        self._closing = self._thread.submit(self._close_dump)
        self._thread.shutdown(wait=False)

    def _left_out_in_words(self) -> str:
        counted = self._left_out.items()
        return ", ".join(f"{count} request{'s' * (count > 1)} {kind}" for kind, count in counted)

    def _close_dump(self) -> None:
        try:
            if self._left_out:
                self._writer.dump.meta["left_out"] = self._left_out_in_words()
            if self._writer.whole_steps == 0:
                raise ValueError("no request was recorded")
            if not self.error:
                self._writer.finish()
        except Exception as error:
            self.note_failure(error)
        if self.error:
            self._writer.abandon(self.error)

    def stop(self, reason: str = "", waits: bool = True) -> Report:
        """With a reason, the dump is left unfinished. It may be called again."""
        if not self.has_ended:
            self.error = self.error or reason
        self.detach()
        if not waits and not self._closing.done():
            return {"is_writing": True}
        self._thread.shutdown()
        return {
            "folder": str(self._writer.dump.folder.resolve()),
            "requests": self._admitted,
            "steps": self._writer.whole_steps,
            "bytes": self._bytes,
            "left_out": self._left_out_in_words(),
            "error": self.error,
        }
