"""Writes a server's passes as the steps of a dump."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from lockstep.dump import Dump, Request
from lockstep.replies import Choice, Replies, Reply
from lockstep.serving.lineage import Lineage
from lockstep.serving.passes import Asked, ForwardPass, Share

_NOT_RECORDED = -1  # in place of a digest


@dataclass
class _Followed:
    """A request that is being recorded."""

    reply: Reply | None = None  # None if nothing is known but the ids that it is fed
    ids: list[int] = field(default_factory=list)  # its prompt, and then its choices
    sequence: int = -1
    path: Any = None


def _reads_from(share: Share, others: list[Share]) -> bool:
    if share.slots is None or share.prefill is None:
        return False
    written = np.concatenate([one.slots[one.cached :] for one in others])
    return bool(np.isin(share.slots[: share.cached], written).any())


class Writer:
    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.replies = Replies(dump)
        self.lineage = Lineage()
        self.followed: dict[str, _Followed] = {}
        self.sequences = 0
        self.whole_steps = 0
        (dump.folder / "UNFINISHED").touch()

    def admit(self, request: str, asked: Asked) -> None:
        self.followed[request] = _Followed()
        if asked.prompt:
            reply = Reply(asked.settings, prompt=asked.prompt)
            self.replies.all.append(reply)
            self.followed[request] = _Followed(reply, list(asked.prompt))
            self.dump.meta |= {"adapter": asked.adapter} if asked.adapter else {}

    def write(self, one: ForwardPass) -> None:
        """A request may read a prefix that another computes in the same pass. It then goes in a
        later step, since a step's forks come before its rows."""
        self.lineage.forget(one.overwritten)
        waiting = one.shares
        while waiting:
            ready = [share for share in waiting if not _reads_from(share, waiting)] or waiting
            self._write_step(one, sorted(ready, key=lambda share: share.rows[0]))
            waiting = [share for share in waiting if all(share is not other for other in ready)]

    def _write_step(self, one: ForwardPass, shares: list[Share]) -> None:
        requests = [self._place(share) for share in shares]
        rows = [row for share in shares for row in share.rows]
        self.dump.start_step(one.tokens[rows], requests, one.positions[rows])
        places: Any = np.searchsorted(one.rows, rows)
        if np.array_equal(places, np.arange(len(one.rows))):
            places = slice(None)  # which saves a copy
        last = np.zeros((len(rows), 0))
        for name, values in one.tensors.items():
            self.dump.keep(name, last := values[places])
        with_logits = [place for place, row in enumerate(rows) if row in one.logits]
        if with_logits:
            self.dump.save_logits(
                np.stack([one.logits[rows[at]] for at in with_logits]), with_logits
            )
        self._finish_step()

        digests = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in last]
        first = 0
        for share in shares:
            end = first + len(share.rows)
            self._note_rows(share, one.tokens[share.rows].tolist(), digests[first:end], end)
            first = end

    def _finish_step(self) -> None:
        self.dump.finish_step()
        self.whole_steps += 1

    def _place(self, share: Share) -> Request:
        """Finds the sequence that a share goes on from."""
        own, cached = self.followed[share.request], share.cached
        if share.prefill is not None and own.reply is not None:
            if share.prefill > len(own.ids):
                raise ValueError("Lockstep cannot follow a request whose prompt grows as it runs")
            # A request that was preempted may have lost its latest choice.
            del own.reply.choices[share.prefill - len(own.reply.prompt) :]
            del own.ids[share.prefill :]
        slots = None if share.slots is None else share.slots[:cached]
        has_them = own.path is not None and len(own.path) == cached
        if has_them and (slots is None or not self.lineage.is_replaced(own.path, slots)):
            return Request(own.sequence, cached, len(share.rows))

        if cached > len(own.ids):
            raise ValueError(f"a request has {cached} cached tokens, and {len(own.ids)} are known")
        own.sequence, self.sequences = self.sequences, self.sequences + 1
        own.path = [] if slots is None else self.lineage.shared_path(own.ids[:cached], slots)
        source = self.lineage.sequence_with(own.path[-1]) if own.path else None
        if (shared := len(own.path)) == cached:
            return Request(own.sequence, cached, len(share.rows), source)

        # The other cached tokens are older than the recording, or hold what they should not.
        ids = own.ids[shared:cached]
        self.dump.start_step(ids, [Request(own.sequence, shared, len(ids), source)])
        self.dump.meta.setdefault("unrecorded_steps", []).append(self.dump.step)
        self._finish_step()
        own.path = self.lineage.extend(
            own.path,
            own.sequence,
            ids,
            [_NOT_RECORDED] * len(ids),
            None if slots is None else slots[shared:],
        )
        return Request(own.sequence, cached, len(share.rows))

    def _note_rows(self, share: Share, tokens: list[int], digests: list[int], end: int) -> None:
        """`end` is where its rows end within the step."""
        own = self.followed[share.request]
        slots = None if share.slots is None else share.slots[share.cached :]
        own.path = self.lineage.extend(own.path, own.sequence, tokens, digests, slots)
        if own.reply is None:
            own.ids[share.cached :] = tokens
        elif len(own.path) >= (share.prefill or 0):  # or the choice is thrown away
            for row, token in enumerate(share.chosen, end - len(share.chosen)):
                own.reply.choices.append(Choice(self.dump.step, row, token))
            own.ids += share.chosen

    def _save_replies(self) -> None:
        self.replies.all = [reply for reply in self.replies.all if reply.choices]
        self.replies.save()

    def finish(self) -> None:
        self._save_replies()
        self.dump.finish()

    def abandon(self, reason: str) -> None:
        """Leaves the dump unfinished, but fit to be judged as far as it goes if the disk allows."""
        shutil.rmtree(self.dump.folder / f"step{self.whole_steps}", ignore_errors=True)
        with suppress(OSError):
            (self.dump.folder / "UNFINISHED").write_text(f"{reason}\n", encoding="utf-8")
            self._save_replies()
            self.dump.save_meta()
