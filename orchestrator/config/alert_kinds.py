"""The kinds of alert. Readers need them too, and must not wait for the import of Pydantic."""

from typing import Literal, get_args

# The gravest comes first.
AlertKind = Literal["not_finite", "failing", "disagrees", "worsening", "unchanged", "quiet", "behind"]
ALERT_KINDS: tuple[AlertKind, ...] = get_args(AlertKind)
