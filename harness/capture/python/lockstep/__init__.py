"""Records transformers models for Lockstep, loads traces and judges them."""

from lockstep.judging import CouldNotJudge, assert_agrees, check
from lockstep.loading import load
from lockstep.recording import record

__all__ = ["CouldNotJudge", "assert_agrees", "check", "load", "record"]
