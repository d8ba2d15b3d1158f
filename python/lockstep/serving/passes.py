"""A server's forward pass, as its recorder hands it to the writer."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.replies import Settings

NO_SLOT = -1  # for a token that the cache has dropped, as behind a sliding window


@dataclass
class Asked:
    """A request as the client sent it."""

    prompt: list[int]  # empty if it is not known, and then neither are the settings
    settings: Settings
    adapter: str = ""  # the folder of its LoRA adapter
    obstacle: str = ""  # in words, if it is of a kind that cannot be judged


@dataclass
class Share:
    """One request's part of a pass."""

    request: str
    rows: list[int]  # within the pass, without drafts that were rejected
    cached: int  # the tokens that it has before them
    slots: Any = None  # where the cache holds those tokens and then its rows
    chosen: list[int] = field(default_factory=list)  # an id for each of its last rows
    prefill: int | None = None  # how many ids it must be fed, while it is being prefilled


@dataclass
class ForwardPass:
    tokens: Any
    positions: Any
    shares: list[Share] = field(default_factory=list)  # of the requests that are recorded
    overwritten: Any = ()  # the cache's slots that any request writes to
    rows: Any = ()  # those that `tensors` have, in rising order
    tensors: dict[str, Any] = field(default_factory=dict)
    logits: dict[int, Any] = field(default_factory=dict)  # by row
