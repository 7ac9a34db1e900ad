"""Works out which step a checkpoint belongs to."""

import re
from typing import NamedTuple

from orchestrator.checkpoints.formats.base import as_step

# Increase this when the rules for reading names change, so that stored results are numbered anew.
NAMING_RULES = 3

_SUFFIX = re.compile(r"(\.weights)?\.(h5|hdf5|keras|json|ckpt|pt|pth|bin|safetensors|pkl|npz|zip)$")
_GAP = r"[-_=.: ]*"
_START = r"(?<![a-z])"
_END = r"(?![a-z\d])"
_DECIMAL = r"\d+\.\d+(e[-+]?\d+)?|\de-\d+"
_COUNT = rf"(?P<count>\d+(\.\d+)?[km]{_END}|\d++)"
_STEP_WORDS = rf"step|{_START}(iter(ation)?|itr|it|update)"
_EPOCH_WORDS = rf"epoch|{_START}(episode|ep)"
_CHECKPOINT_WORDS = rf"ckpt|checkpoint|{_START}(chkpt|cp)"
_SETTINGS = (
    "seed|fold|run|trial|exp|v|ver|version|bs|batch|batch_?size|size|lr|wd|dropout|dim|hidden|units|layers|width|depth"
    "|heads|rank|gpu|worker|shard|top|patch|fp|bf|float|int|acc|accuracy|mae|mse|loss|auc|f1|iou|dice|score|reward"
)
# Networks and data whose names have a number, after a separator or not.
_NUMBERED = (
    "resnet|resnext|wrn|vgg|densenet|darknet|efficientnet_?b|inception|mobilenet|yolo|gpt|llama|cifar|imagenet|fer"
    "|caltech|food|flowers|voc|coco|conll|wmt|sst|lenet"
)
_DATE_OR_TIME = re.compile(
    r"(?<!\d)((19|20)\d\d(?P<gap>[-_.])[01]\d(?P=gap)[0-3]\d([-_ t]+[0-2]\d([-_:.]?[0-5]\d){1,2})?"
    r"|20[1-4]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([-_ t]?[0-2]\d([0-5]\d){1,2})?"
    r"|[0-2]\d([-:][0-5]\d){2})(?!\d|\.\d)"
)
_OTHER_NUMBERS = re.compile(
    rf"\d+x\d+|\d+-of-\d+|{_START}({_SETTINGS}){_GAP}({_DECIMAL}|\d+)|({_NUMBERED})v?\d+k?"
    r"|(resnet[-_](18|34|50|101|152)|vgg[-_]1[1369]|cifar[-_]100?|imagenet[-_]\d+k)(?!\d)"
    # As torchvision and timm name theirs: vit_b_16, swin_t_4, regnet_y_400mf, resnext50_32x4d, vit_base_patch16_224.
    r"|(?<![a-z])(vit|deit|beit|swin|mixer)([-_](t|s|b|l|h|g|ti|tiny|small|base|large|huge))?"
    r"([-_]?(patch|p|window)?(4|7|8|12|14|16|32)(?!\d))+([-_](224|256|384|512)(?!\d))?"
)
_AMOUNTS = re.compile(rf"\d+[-_]?(layers?|units|dim|classes|heads|batch|bits?|px|gpus?){_END}")
_NICKNAME = re.compile(r"best|final|last|latest")


class Step(NamedTuple):
    """A checkpoint's step, and where it was read from."""

    number: int | None
    # "stored", "name", "regex" or "none".
    source: str


def _parse_count(count: str) -> int | None:
    """Returns the step that a count such as `500` or `1.5k` stands for."""
    scale = {"k": 1000, "m": 1_000_000}.get(count[-1], 1)
    if scale == 1:
        return as_step(int(count))
    return as_step(round(float(count[:-1]) * scale))


def _count_beside(text: str, words: str) -> str | None:
    """Returns the count beside one of the words, as in `step-100` or `100_steps`.

    The name `epoch_07.0.91` has one, and `ckpt_0.91` has none.
    """
    after = re.search(rf"({words})s?{_GAP}(?!0\.\d++(?!\.\d)){_COUNT}", text)
    before = re.search(rf"(?<![a-z\d.]){_COUNT}[-_ ]?({words})s?(?![a-z])", text)
    # In `100_steps_4layers`, the number after the word counts something else.
    if after and before and _AMOUNTS.match(text, after.start("count")):
        return before["count"]
    match = after or before
    return match["count"] if match else None


def _lone_number(text: str) -> str | None:
    """Returns the text's only whole number, or of several the only one that is padded with zeros."""
    # In `net2.07-0.41`, the first dot only sets the name apart from the epoch.
    text = re.sub(r"(?<=[a-z])\d+(?=\.\d+-\d+\.\d)", "", text)
    text = re.sub(r"(?<=\d)\.(?=0\.\d)", "-", text)
    text = re.sub(_DECIMAL, "#", text)
    numbers = re.findall(rf"(?<![^\W_])\d+k?{_END}", text)
    if len(numbers) == 1:
        return numbers[0]
    if numbers:
        padded = [number for number in numbers if re.match(r"0\d", number)]
        return padded[0] if len(padded) == 1 else None
    # Joined to a word, a number counts only at the end, as in `agent200`.
    joined = re.search(r"(?:[^\W\d_]{3}|^[^\W\d_]+|[-_.]e)(\d+)$", text)
    return joined[1] if joined and not _NICKNAME.search(text) else None


def step_in_name(name: str) -> int | None:
    """Returns the step in a name, or None if the name leaves doubt, since no step is better than a wrong one."""
    text = _SUFFIX.sub("", name.lower())
    if text.isdecimal():
        return as_step(int(text))
    text = _OTHER_NUMBERS.sub("#", text)
    # Millions of steps may look like a date, but a file that is merely called a checkpoint often has one.
    undated = _DATE_OR_TIME.sub("#", text)
    count = (
        _count_beside(text, _STEP_WORDS)
        or _count_beside(undated, _EPOCH_WORDS)
        or _count_beside(undated, _CHECKPOINT_WORDS)
        or _lone_number(_AMOUNTS.sub("#", undated))
    )
    return _parse_count(count) if count else None


def epoch_in_name(name: str) -> int | None:
    """Returns the number in a name that may count epochs: the one called so, or else one that is not called a step."""
    text = _DATE_OR_TIME.sub("#", _OTHER_NUMBERS.sub("#", _SUFFIX.sub("", name.rpartition("/")[2].lower())))
    if count := _count_beside(text, _EPOCH_WORDS):
        return _parse_count(count)
    return None if _count_beside(text, _STEP_WORDS) else step_in_name(name.rpartition("/")[2])


def resolve_step(rule: str, name: str, stored: int | None) -> Step:
    """Returns a checkpoint's step under a job's `step` key. A file with no step takes that of its subfolder."""
    *folders, own_name = name.split("/")
    step = _apply_rule(rule, own_name, stored)
    if step.number is None and folders:
        return _apply_rule(rule, folders[-1], None)
    return step


def _apply_rule(rule: str, name: str, stored: int | None) -> Step:
    """Applies the rule to one part of a path. A rule other than "stored", "name" or "auto" is a regex."""
    if rule == "stored":
        return _step_from(stored, "stored")
    if rule == "name":
        return _step_from(step_in_name(name), "name")
    if rule == "auto":
        if not stored:
            named = step_in_name(name)
            if named not in (None, stored):
                return Step(named, "name")
        return _step_from(stored, "stored")
    match = re.search(rule, name)
    if match and (match[1] or "").isdecimal():
        return _step_from(as_step(int(match[1])), "regex")
    return Step(None, "none")


def _step_from(number: int | None, source: str) -> Step:
    return Step(number, "none" if number is None else source)
