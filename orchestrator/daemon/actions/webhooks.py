"""Posts one event to a webhook."""

import threading
from base64 import b64encode
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from orchestrator.core.errors import describe
from orchestrator.core.formatting import duration
from orchestrator.core.throttling import retry_after
from orchestrator.daemon.actions.chat import body_for

# Discord turns away Python's own agent.
_HEADERS = {"Content-Type": "application/json", "User-Agent": "checkpoint-orchestrator"}
_TOO_MANY = 429
_UNAVAILABLE = 503


class Undelivered(NamedTuple):
    """Says why a message did not reach its webhook."""

    problem: str
    # This is set only where the server has turned the message away for now, so that sending it again cannot double it.
    try_again_in: float | None = None


def _with_password_as_header(url: str) -> tuple[str, dict[str, str]]:
    """Returns the URL without its user and password, and the header that carries them instead."""
    parts = urlsplit(url)
    if parts.username is None:
        return url, {}
    credentials = b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}")).decode()
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), {"Authorization": f"Basic {credentials}"}


def post(url: str, payload: dict[str, Any], timeout: float) -> Undelivered | None:
    """Posts the payload once, within the timeout. Returns None if it was delivered."""
    import urllib.request
    from http.client import InvalidURL
    from urllib.error import HTTPError

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        """Refuses redirects, which would turn the POST into a GET and lose the event without a word."""

        def redirect_request(self, *_: Any) -> None:
            return None

    outcomes: list[Undelivered | None] = []

    def send() -> None:
        try:
            address, headers = _with_password_as_header(url)
            request = urllib.request.Request(address, body_for(url, payload), _HEADERS | headers)
            urllib.request.build_opener(NoRedirects).open(request, timeout=timeout).close()
            outcomes.append(None)
        except (ValueError, InvalidURL):  # Their texts quote the address.
            outcomes.append(Undelivered("its address is malformed; write characters such as spaces as %20"))
        except HTTPError as error:
            pause = retry_after(error.headers.get("Retry-After"))
            is_turned_away = error.code == _TOO_MANY or (error.code == _UNAVAILABLE and pause is not None)
            if is_turned_away:
                outcomes.append(Undelivered(describe(error), try_again_in=pause or 0.0))
            else:
                outcomes.append(Undelivered(describe(error)))
        except Exception as error:
            outcomes.append(Undelivered(describe(error)))

    # A socket's timeout starts afresh with each byte, so only a thread bounds the whole.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(timeout)
    return outcomes[0] if outcomes else Undelivered(f"no answer within {duration(timeout)}")
