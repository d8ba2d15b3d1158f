"""Records inference engines for Lockstep, loads traces and judges them."""

from lockstep.judging import CouldNotJudge, TakenOnTrust, assert_agrees, check
from lockstep.loading import load
from lockstep.recorders.sglang_dump import from_sglang
from lockstep.recording import record
from lockstep.specifying import assert_close, describe

__all__ = [
    "CouldNotJudge",
    "TakenOnTrust",
    "assert_agrees",
    "assert_close",
    "check",
    "describe",
    "from_sglang",
    "load",
    "record",
]
