"""The `lockstep-llama` command, which records the user's own libllama. See docs/llama-cpp.md.

It is kept out of the `lockstep` package, because libllama must be loaded before numpy is.
"""


class Refusal(Exception):
    """What cannot be recorded, in words for the user."""
