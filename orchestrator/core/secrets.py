"""Takes secrets out of settings and of text before either is stored.

A value is judged by the words of every name above it, and by its own shape. When in doubt it is hidden, since a builder
that needs it still gets it from the run's file.
"""

import re
from collections import Counter
from collections.abc import Iterator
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
_MODEL_WORDS_TEXT = """
    pad padding bos eos eot eod eoi sos unk oov sep cls mask start end stop special blank null delimiter boundary
    decoder prefix suffix middle fim image img video audio text word placeholder initializer instance modifier trigger
    think class label labels target targets input inputs output outputs feature features obs observation action reward
    state metric metrics monitor loss score sort sorting group index idx column col field data dataset split prompt
    response question answer message messages chat content caption cond stage model checkpoint ckpt ema param params
    weight weights rng prng random seed join primary foreign partition cache lookup ignore exclude include missing
    unexpected mlp cnn query attention attn forward backward first second single multi two max min num n per new
    high low band pooling
"""
# As a name's last word, these say that the value only describes a secret, as in `password_file` and `token_type`.
_DESCRIBING_WORDS_TEXT = """
    file path dir env var name type kind mode method pattern level format field column col dim dims size len length
    count bits enabled required timeout limit prefix suffix map mapping pooling mixer mixing strategy proj norm fn
    error exception warning rate ratio seen used
"""
_MODEL_WORDS = set(_MODEL_WORDS_TEXT.split())
_DESCRIBING_WORDS = set(_DESCRIBING_WORDS_TEXT.split())
# Beside one of these, a doubtful word does name a secret, as in `hub_key`.
_OWNER_WORDS = {"api", "access", "secret", "private", "signing", "encryption", "license", "hub", "hf", "wandb", "aws"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A tokeniser's special token, an amount such as "10B", or no value.
_HARMLESS_TEXT = re.compile(r"<.*>|\[.*\]|\W*|[\d.]{1,5}([kmbt]|e\d+)|none|null|true|false", re.IGNORECASE | re.DOTALL)

# No provider's key or token is this plain, as in `token = "char"`.
_PLAIN_WORD = re.compile(r"[a-z]{1,5}")
_RANDOM_TEXT = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}|(?:[\da-f]{4}-){4}[\da-f]{12}")

KEY_START = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,20}-----")
KEY_LINE = re.compile(r"[\w+/=]+|(Proc-Type|DEK-Info): .*|-----END [A-Z ]*-----")
# What providers' tokens look like, wherever they stand.
_TOKEN_SHAPES = (
    rf"{KEY_START.pattern}(?s:.*?)(?:-----END [A-Z ]{{0,40}}-----|\Z)",
    r"(?:hf|gh[pousr]|npm|gsk|r8)_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|glpat-|xox[abeprs]-|xapp-|pypi-AgE|wandb_v1_|[rs]k_(?:live|test)_|ya29\.|AIza)[\w-]{16,}",
    # But not the name of a model, as in "sk-learn-random-forest-v2".
    r"sk(?!(?:-[a-z]{1,12}\d{0,3})+(?![\w-]))-[\w-]{16,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"Bearer +[\w.~+/=-]{8,}",
    r"(?<=\blogin )(?:local-)?[\da-f]{40}",
    r"(?:(?<= -u )|(?<= --user ))[\w.@-]{1,80}:[^\s\"']+",
    # An HTTP client's errors give an address without its host.
    r"(?<=\s)/(?:services/T\w+/B\w+|api/webhooks/\d+)/[\w-]+",
)
_TOKEN = re.compile(rf"(?<![\w-])(?:{'|'.join(_TOKEN_SHAPES)})")
# In Azure's addresses, what stands before the @ is a container.
_USER = r"""(?<!abfs://)(?<!abfss://)(?<!wasbs://)(?:[^/\s"']{0,512}|[^/\s"':@]{0,256}:(?!\d+/)[^\s"'@]{0,256})"""
_ADDRESS = re.compile(rf"""(?<=\w://)(?:(?P<user>{_USER})@)?(?P<rest>[^\s"'<>]*)""")
_WEBHOOK_PATH = re.compile(
    r"^((?:hooks?\.|[^/]{0,80}webhook)[^/]*/|[^?]*?/(?:services(?=/T\w*/B)|web_?hooks?\w*|bot(?=\d+:))/?)[^?#]+",
    re.IGNORECASE,
)
_SIGNED_QUERY = re.compile(r"(?:^|[&;_-])(?:sig|signature|code|hmac|googleaccessid)=", re.IGNORECASE)
_SIGNATURE = re.compile(r"([?&][\w-]{0,12}?sig(?:nature)?=)[^\s\"'&]+", re.IGNORECASE)
_VALUE = r"""(?P<value>"[^"]{0,4096}"|'[^']{0,4096}'|(?:(?:Bearer|Basic|Token) +)?[^\s"';&]{1,4096})"""
# What stands between a name and its value in a command line, a connection string, a header, JSON, Python or a table.
_SIGNS = r""": \w+ = |["']? *= *|["'] *: *|: +| *\.{3,} *| +[│|] +|(?P<in_arguments>["'], *(?!["' ]*--)| +(?!-))"""
_NAMED = re.compile(
    rf"(?<![\w.-])(?P<name>(?i:(?:api|access|secret|private) (?=key|token))?[\w.-]{{1,80}})(?:{_SIGNS})"
)
_NAMED_VALUE = re.compile(_VALUE)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z_-]+")
# A secret that is this long is also hidden where it stands under another name.
_SHORTEST_REPEATED = 8
# The keys of a table that stands for one named value, as in {"name": "HF_TOKEN", "value": …}.
_PAIR_NAMES = ("name", "key")
_PAIR_VALUES = ("value", "values", "default")


def _words(name: str) -> list[str]:
    """Splits a name in any case style into lower-case words."""
    return [word.lower() for word in _WORD.findall(name)]


def _may_name_a_secret(words: list[str]) -> bool:
    """Returns whether a name with these words could hold a secret, before its value is looked at."""
    if not words or words[-1] in _DESCRIBING_WORDS:
        return False
    is_doubtful = bool(_DOUBTFUL_WORDS.intersection(words)) or words[-1].endswith(("key", "token", "api"))
    return is_doubtful or any(map(_SECRET_WORD.fullmatch, words))


def _names_a_secret(name: str, value: object) -> bool:
    """Returns whether a plain value under this name is a secret."""
    words = _words(name)
    if not _may_name_a_secret(words) or value is None or isinstance(value, bool | float) or value == "":
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    has_owner = bool(_OWNER_WORDS.intersection(words) and _DOUBTFUL_WORDS.intersection(words))
    if not isinstance(value, str):
        return has_owner and words[-1] in ("key", "token")
    if _HARMLESS_TEXT.fullmatch(value):
        return False
    if has_owner or _RANDOM_TEXT.search(value):
        return True
    is_plain = words in (["key"], ["token"]) and _PLAIN_WORD.fullmatch(value)
    return bool(_DOUBTFUL_WORDS.intersection(words)) and not is_plain and not _MODEL_WORDS.intersection(words)


def _hide_in_address(match: re.Match[str]) -> str:
    """Returns a matched URL with its user, a webhook's path and a secret query hidden."""
    place, mark, query = match["rest"].partition("?")
    place = _WEBHOOK_PATH.sub(rf"\1{HIDDEN}", place)
    arguments = (argument.partition("=") for argument in re.split("[&;]", query))
    if _SIGNED_QUERY.search(query) or any(_names_a_secret(name, value) for name, _, value in arguments):
        query = HIDDEN
    user = "" if match["user"] is None else f"{HIDDEN}@"
    return user + place + mark + query


def _hide_named_values(text: str) -> str:
    """Hides each value in the text that follows a secret's name, as in `password=…`."""
    parts = []
    done = 0
    for named in _NAMED.finditer(text):
        name = named["name"]
        if named.start() < done or (named["in_arguments"] and not name.startswith("-")):
            continue
        if text.startswith(HIDDEN, named.end()):
            continue
        if not _may_name_a_secret(_words(name)):
            continue
        value = _NAMED_VALUE.match(text, named.end())
        if not value:
            continue
        content = value[0].strip("\"',)}")
        # In a sentence, "key: x" and "token: x" are seldom secrets, and numbers under such names never are.
        is_prose = named[0] == f"{name}: " and name.lower() in _DOUBTFUL_WORDS and not _RANDOM_TEXT.search(content)
        is_number = re.fullmatch(r"[-+\d.,e%]{1,12}|true|false|none|null", content, re.IGNORECASE)
        if not is_prose and _names_a_secret(name, 0 if is_number else content):
            parts += [text[done : value.start()], HIDDEN]
            done = value.end()
    return "".join(parts) + text[done:]


def hide_in_text(text: str) -> str:
    """Hides tokens, the secret parts of addresses, and values that follow a secret's name."""
    text = _TOKEN.sub(HIDDEN, text)
    text = _ADDRESS.sub(_hide_in_address, text)
    return _hide_named_values(_SIGNATURE.sub(rf"\1{HIDDEN}", text))


def _names_in_list(items: list[Any], place: int) -> tuple[str, ...]:
    """Returns the name that a list's item gets from the item before it, or no name.

    An argument is named by the flag before it, and the second of a pair by the first.
    """
    before = items[place - 1] if place else None
    item = items[place]
    if not isinstance(before, str) or (isinstance(item, str) and _FLAG.fullmatch(item)):
        return ()
    is_pair = len(items) == 2 and " " not in before and before not in _DOUBTFUL_WORDS
    return (before,) if is_pair or _FLAG.fullmatch(before) else ()


def _hide_in_table(table: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Returns a copy of a table with the secrets in its keys and values hidden."""
    labels = tuple(table[key] for key in _PAIR_NAMES if isinstance(table.get(key), str))
    is_pair = bool(labels) and any(key in table for key in _PAIR_VALUES)
    hidden = {}
    for key, value in table.items():
        if is_pair and key in _PAIR_NAMES:
            hidden[key] = _hide(value, names)
        else:
            pair_names = labels if key in _PAIR_VALUES else ()
            hidden[hide_in_text(key)] = _hide(value, (*names, *pair_names, key))
    return hidden


def _hide(value: Any, names: tuple[str, ...]) -> Any:
    """Returns a copy of a value with its secrets hidden. `names` are the keys and flags that lead to it."""
    if isinstance(value, dict):
        return _hide_in_table(value, names)
    if isinstance(value, list):
        return [_hide(item, (*names, *_names_in_list(value, place))) for place, item in enumerate(value)]
    is_described = bool(names) and bool(_DESCRIBING_WORDS.intersection(_words(names[-1])[-1:]))
    if not is_described and any(_names_a_secret(name, value) for name in names):
        return HIDDEN
    return hide_in_text(value) if isinstance(value, str) else value


def texts_in(value: Any) -> Iterator[str]:
    """Yields each string in nested lists and dicts, apart from the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)


def _hide_repeats(value: Any, secrets: set[str]) -> Any:
    """Returns a copy of a value in which each string that equals one of these secrets is hidden."""
    if isinstance(value, dict):
        return {key: _hide_repeats(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide_repeats(item, secrets) for item in value]
    return HIDDEN if isinstance(value, str) and value in secrets else value


def hide(value: Any) -> Any:
    """Returns a copy of something that JSON can hold, with HIDDEN for each secret.

    An alias in YAML, or an interpolation, may repeat a secret under an ordinary name.
    """
    hidden = _hide(value, ())
    secrets = Counter(texts_in(value)) - Counter(texts_in(hidden))
    return _hide_repeats(hidden, {text for text in secrets if len(text) >= _SHORTEST_REPEATED})


def fill_in(hidden: Any, source: Any) -> Any:
    """Returns `hidden` with its secrets back, as far as `source` has them in the same places."""
    if isinstance(hidden, dict) and isinstance(source, dict):
        return {key: fill_in(value, source[key]) if key in source else value for key, value in hidden.items()}
    if isinstance(hidden, list) and isinstance(source, list) and len(hidden) == len(source):
        return [fill_in(*pair) for pair in zip(hidden, source, strict=True)]
    return source if isinstance(hidden, str) and HIDDEN in hidden else hidden
