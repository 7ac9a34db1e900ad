"""Takes secrets out of settings and of text before either is stored.

A value is judged by the words of every name above it, and by its own shape. When in doubt it is hidden, since a builder
that needs it still gets it from the run's file.
"""

import re
from typing import Any

HIDDEN = "[hidden]"

# A name with one of these words holds a secret, whatever its value.
_SECRET_WORD = re.compile(
    r"\w*(pass(word|wd|phrase|code)s?|secrets?)|credentials?|creds|authori[sz]ation|cookies?|webhooks?"
    r"|\w*(api|access|secret|private)keys?|\w*(auth|access|api|hub|hf|refresh|session)token"
)
# These have other meanings too, as in `pad_token` and `label_key`. So they count only for text, and not beside the
# words that follow.
_DOUBTFUL_WORDS = {"token", "tokens", "key", "keys", "auth", "pass", "pwd", "pw", "pat", "jwt", "bearer", "dsn", "sas"}
_OF_MODELS = """
    pad padding bos eos eot eod eoi sos unk oov sep cls mask start end stop special blank null delimiter boundary
    decoder prefix suffix middle fim image img video audio text word placeholder initializer instance modifier trigger
    think class label labels target targets input inputs output outputs feature features obs observation action reward
    state metric metrics monitor loss score sort sorting group index idx column col field data dataset split prompt
    response question answer message messages chat content caption cond stage model checkpoint ckpt ema param params
    weight weights rng prng random seed join primary foreign partition cache lookup ignore exclude include missing
    unexpected mlp cnn query attention attn forward backward first second single multi two max min num n per new
"""
# As a name's last word, these say that the value only describes a secret, as in `password_file` and `token_type`.
_DESCRIBING = """
    file path dir env var name type kind mode method pattern level format field column col dim dims size len length
    count bits enabled required timeout limit prefix suffix map mapping pooling mixer mixing strategy proj norm fn
"""
_MODEL_WORDS, _DESCRIBING_WORDS = set(_OF_MODELS.split()), set(_DESCRIBING.split())
_OWNER_WORDS = {"api", "access", "secret", "private", "signing", "encryption", "license", "hub", "hf", "wandb", "aws"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A tokeniser's special token, an amount such as "10B", or no value.
_HARMLESS_TEXT = re.compile(r"<.*>|\[.*\]|\W*|[\d.]{1,5}([kmbt]|e\d+)|none|null|true|false", re.IGNORECASE | re.DOTALL)

# What providers' tokens look like, wherever they stand.
_TOKEN_SHAPES = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)",
    r"(?:hf|gh[pousr]|npm|gsk|r8)_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|glpat-|xox[abeprs]-|xapp-|pypi-AgE|wandb_v1_|[rs]k_(?:live|test)_|sk-|ya29\.|AIza)[\w-]{16,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"Bearer +[\w.~+/=-]{8,}",
)
_TOKEN = re.compile(rf"(?<![\w-])(?:{'|'.join(_TOKEN_SHAPES)})")
_ADDRESS = re.compile(r"""(?<=\w://)(?:(?P<user>[^/\s"']*|[^/\s"':@]*:(?!\d+/)[^\s"'@]*)@)?(?P<rest>[^\s"'<>]*)""")
_WEBHOOK_PATH = re.compile(
    r"^((?:hooks?\.|[^/]*webhook)[^/]*/|[^?]*?/(?:services(?=/T\w*/B)|web_?hooks?\w*|bot(?=\d+:))/?)[^?#]+",
    re.IGNORECASE,
)
_SIGNED_QUERY = re.compile(r"(?:^|[&;_-])(?:sig|signature|code|hmac|googleaccessid)=", re.IGNORECASE)
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token) +)?[^\s"';&]+)"""
# As on a command line, in a connection string, in a header or in JSON.
_NAMED = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?P<sign>["']? *= *|["'] *: *|: +| +(?!-))""")
_NAMED_VALUE = re.compile(_VALUE)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_PAIR_NAMES, _PAIR_VALUES = ("name", "key"), ("value", "values", "default")


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _names_a_secret(name: str, value: object) -> bool:
    """Judges one name of a plain value."""
    words = _words(name)
    if not words or words[-1] in _DESCRIBING_WORDS or value is None or isinstance(value, bool) or value == "":
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    if not _DOUBTFUL_WORDS.intersection(words):
        return False
    has_owner = bool(_OWNER_WORDS.intersection(words))
    if not isinstance(value, str):
        return has_owner and words[-1] in ("key", "token")
    if _HARMLESS_TEXT.fullmatch(value):
        return False
    return has_owner or not _MODEL_WORDS.intersection(words)


def _hide_in_address(match: re.Match[str]) -> str:
    place, mark, query = match["rest"].partition("?")
    place = _WEBHOOK_PATH.sub(rf"\1{HIDDEN}", place)
    arguments = (each.partition("=") for each in re.split("[&;]", query))
    if _SIGNED_QUERY.search(query) or any(_names_a_secret(name, value) for name, _, value in arguments):
        query = HIDDEN
    user = "" if match["user"] is None else f"{HIDDEN}@"
    return user + place + mark + query


def _hide_named_values(text: str) -> str:
    parts, done = [], 0
    for named in _NAMED.finditer(text):
        name, sign = named["name"], named["sign"]
        is_flag = name.startswith("-")
        if named.start() < done or (sign.isspace() and not is_flag):
            continue
        if not (value := _NAMED_VALUE.match(text, named.end())):
            continue
        # In a sentence, "key: x" and "token: x" are seldom secrets, and numbers under such names never are.
        is_prose = sign.startswith(":") and name.lower() in _DOUBTFUL_WORDS
        content = value[0].strip("\"',)}")
        is_number = re.fullmatch(r"[-+\d.e]{1,12}|true|false|none|null", content, re.IGNORECASE)
        if not is_prose and _names_a_secret(name, 0 if is_number else content):
            parts += [text[done : value.start()], HIDDEN]
            done = value.end()
    return "".join(parts) + text[done:]


def hide_in_text(text: str) -> str:
    """Hides tokens, the secret parts of addresses, and values that follow a secret's name."""
    text = _TOKEN.sub(HIDDEN, text)
    return _hide_named_values(_ADDRESS.sub(_hide_in_address, text))


def _names_in_list(items: list[Any], place: int) -> tuple[str, ...]:
    """An argument is named by the flag before it, and the second of a pair by the first."""
    before, item = items[place - 1] if place else None, items[place]
    if not isinstance(before, str) or (isinstance(item, str) and _FLAG.fullmatch(item)):
        return ()
    is_pair = len(items) == 2 and " " not in before and before not in _DOUBTFUL_WORDS
    return (before,) if is_pair or _FLAG.fullmatch(before) else ()


def _hide_in_table(table: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    # As in {"name": "HF_TOKEN", "value": …}.
    labels = tuple(table[key] for key in _PAIR_NAMES if isinstance(table.get(key), str))
    is_pair = bool(labels) and any(key in table for key in _PAIR_VALUES)
    hidden = {}
    for key, value in table.items():
        if is_pair and key in _PAIR_NAMES:
            hidden[key] = hide(value, names)
        else:
            hidden[hide_in_text(key)] = hide(value, (*names, *(labels if key in _PAIR_VALUES else ()), key))
    return hidden


def hide(value: Any, names: tuple[str, ...] = ()) -> Any:
    """Returns a copy of something that JSON can hold, with HIDDEN for each secret. `names` are those above it."""
    if isinstance(value, dict):
        return _hide_in_table(value, names)
    if isinstance(value, list):
        return [hide(item, (*names, *_names_in_list(value, place))) for place, item in enumerate(value)]
    is_described = bool(names) and bool(_DESCRIBING_WORDS.intersection(_words(names[-1])[-1:]))
    if not is_described and any(_names_a_secret(name, value) for name in names):
        return HIDDEN
    return hide_in_text(value) if isinstance(value, str) else value


def fill_in(hidden: Any, source: Any) -> Any:
    """Returns `hidden` with its secrets back, as far as `source` has them in the same places."""
    if isinstance(hidden, dict) and isinstance(source, dict):
        return {key: fill_in(value, source[key]) if key in source else value for key, value in hidden.items()}
    if isinstance(hidden, list) and isinstance(source, list) and len(hidden) == len(source):
        return [fill_in(*pair) for pair in zip(hidden, source, strict=True)]
    return source if isinstance(hidden, str) and HIDDEN in hidden else hidden
