"""Renders chat templates for `lockstep diff-models`, and to hold a server's prompts to them.

A template is a stranger's code, so it runs only in transformers' sandbox for Jinja.
"""

import json
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

_QUESTION = {"role": "user", "content": 'Is <b>it</b> "warm" in Zürich?'}
_SYSTEM = {"role": "system", "content": "Answer briefly."}
_ANSWER = {"role": "assistant", "content": " Not today.\n"}
_REASONED = {"role": "assistant", "content": "<think>\nIt is May.\n</think>\n\nYes."}
_AGAIN = {"role": "user", "content": "  And tomorrow?\n\n"}
_IN_PARTS = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}
_CALL_ID = "call00001"  # some templates insist on nine characters
_FUNCTION = {"name": "weather", "arguments": {"city": "Zürich"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": "weather", "content": "21"}

_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_QUESTION]},
    "a system prompt": {"messages": [_SYSTEM, _QUESTION]},
    "several turns": {"messages": [_QUESTION, _ANSWER, _AGAIN, _REASONED, _QUESTION]},
    "a finished chat": {"messages": [_QUESTION, _ANSWER], "add_generation_prompt": False},
    "content in parts": {"messages": [_IN_PARTS]},
    "tools": {"messages": [_QUESTION], "tools": [_TOOL]},
    "a tool's result": {"messages": [_SYSTEM, _QUESTION, _CALL, _RESULT], "tools": [_TOOL]},
    "thinking": {"messages": [_QUESTION], "enable_thinking": True},
    "no thinking": {"messages": [_QUESTION], "enable_thinking": False},
}


def _render(job: dict[str, Any], name: str, chat: dict[str, Any], now: datetime) -> dict[str, str]:
    from transformers.utils.chat_template_utils import render_jinja_template

    day = now + timedelta(job.get("days", 0))
    options = {"add_generation_prompt": True, "strftime_now": lambda form: day.strftime(form)}
    options |= job["tokens"] | chat
    try:
        texts, _ = render_jinja_template(
            [options.pop("messages")], chat_template=job["template"], **options
        )
    except ImportError:
        raise
    except Exception as error:  # a template may refuse a conversation, in any way
        return {"name": name, "error": str(error)}
    return {"name": name, "text": texts[0]}


def _conversations(job: dict[str, Any]) -> dict[str, dict[str, Any]]:
    own = {str(index): {"messages": chat} for index, chat in enumerate(job.get("chats", []))}
    return own or _CONVERSATIONS


def main() -> None:
    """From a list of templates, each with its special tokens and any chats of its own, to a list of
    renderings for each."""
    source, target = map(Path, sys.argv[1:])
    now = datetime.now()
    try:
        renderings = [
            [_render(job, name, chat, now) for name, chat in _conversations(job).items()]
            for job in json.loads(source.read_bytes())
        ]
    except ImportError:
        sys.exit(1)  # without an output, the program says what to install
    target.write_text(json.dumps(renderings))
