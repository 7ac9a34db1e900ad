"""Builds the body that a webhook is sent. Slack and Discord refuse any JSON but their own."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

from orchestrator.core.errors import short_list
from orchestrator.core.formatting import number

_HEADLINES = {"result": "Scored", "best": "New best", "failure": "Failed", "early_stop": "Early stop", "alert": "Alert"}
_SLACK_PATH = re.compile(r"/services/T[A-Z\d]*/B[A-Z\d]*/[^/]+/?")
_DISCORD_PATH = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+(?P<as_slack>/slack)?/?")
# An underscore between two letters or digits is no markup.
_DISCORD_MARKUP = re.compile(r"[\\*~`|<\[]|(?<![^\W_])_|_(?![^\W_])|^[#>-]", re.MULTILINE)
# Discord takes 2,000 characters, and escaping can double them.
_LONGEST = 950


def _message(event: dict[str, Any]) -> str:
    """Returns the event as a few lines of text for a chat."""
    step = "" if event["step"] is None else f" at step {event['step']}"
    headline = f"{_HEADLINES[event['event']]}: {event['job']} on {event['run']}/{event['checkpoint']}{step}"
    scores = (f"{name} {'not finite' if value is None else number(value)}" for name, value in event["metrics"].items())
    lines = [headline, short_list(scores, 8), event["reason"]]
    return "\n".join(filter(None, lines))[:_LONGEST]


def body_for(url: str, event: dict[str, Any]) -> bytes:
    """Returns the JSON to post to that URL. For a chat, names are escaped so that they stay text and notify nobody."""
    path = urlsplit(url).path
    discord = _DISCORD_PATH.fullmatch(path)
    if _SLACK_PATH.fullmatch(path) or (discord and discord["as_slack"]):
        text = _message(event).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return json.dumps({"text": text, "mrkdwn": False}).encode()
    if discord:
        text = _DISCORD_MARKUP.sub(r"\\\g<0>", _message(event))
        return json.dumps({"content": text, "allowed_mentions": {"parse": []}}).encode()
    return json.dumps(event).encode()
