"""Reads pickles without running them. Each class or function that one names is replaced by a stand-in."""

import io
import pickle
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

_REAL_CLASSES = {("collections", "OrderedDict"): OrderedDict}
# Pickles call functions of these packages to make ordinary values.
_VALUE_PACKAGES = ("numpy", "collections", "datetime", "copyreg", "copy_reg", "types", "array", "omegaconf", "zoneinfo")
_VALUE_BUILTINS = ("set", "frozenset", "slice", "range", "xrange", "complex", "bytes", "bytearray", "getattr", "list")
_SYSTEM_PACKAGES = (
    "os",
    "posix",
    "nt",
    "subprocess",
    "commands",
    "shutil",
    "socket",
    "runpy",
    "sys",
    "io",
    "_io",
    "ctypes",
)


class Inert(dict):
    """An object of a class that is never imported, or the result of a call that is never made."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    calls: ClassVar[list[str]] = []
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        """Records the call, unless it only makes a value. An object that is merely filled in never comes here."""
        if not self._makes_a_value():
            self.calls.append(f"{self.module}.{self.name}")

    def _makes_a_value(self) -> bool:
        """Returns whether calling this class or function would only construct an ordinary value."""
        package = self.module.partition(".")[0]
        own_name = self.name.rpartition(".")[2]
        if package in ("builtins", "__builtin__"):
            return self.name in _VALUE_BUILTINS
        if package == "numpy":
            return own_name.startswith("_") or own_name in ("dtype", "scalar") or own_name[:1].isupper()
        is_class = own_name.lstrip("_")[:1].isupper() and package not in _SYSTEM_PACKAGES
        is_of_torch = package == "torch" and own_name.startswith(("_rebuild", "device", "_get_layout"))
        return is_class or is_of_torch or package in _VALUE_PACKAGES or own_name in ("encode", "partial")

    def __call__(self, *_: Any, **__: Any) -> "Inert":
        called = ".".join(argument for argument in self.arguments if isinstance(argument, str))
        self.calls.append(called[:80] or self.name)
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append

    @property
    def attributes(self) -> dict[str, Any]:
        return self.state if isinstance(self.state, dict) else {}


class StandIns:
    """Makes the classes for one pickle, and lists what it would have called."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def _get_member(self, owner: Any, name: str, *_: Any) -> Any:
        """Stands in for `getattr`, by which old protocols name a nested class."""
        if isinstance(owner, type) and issubclass(owner, Inert):
            return self._stand_in(owner.module, f"{owner.name}.{name}")
        return self._stand_in("builtins", "getattr")(owner, name)

    def find_class(self, module: str, name: str) -> Any:
        """Returns the stand-in for a class or function that the pickle names."""
        is_lookup = name == "getattr" and module in ("builtins", "__builtin__")
        return self._get_member if is_lookup else self._stand_in(module, name)

    def _stand_in(self, module: str, name: str) -> type:
        members = {"module": module, "name": name, "calls": self.calls}
        return _REAL_CLASSES.get((module, name)) or type("Inert", (Inert,), members)


class _Reader(pickle._Unpickler):
    """The unpickler in plain Python, since a damaged length makes the compiled one fill all memory."""

    def __init__(self, file: IO[bytes], stand_ins: StandIns, persistent: Callable[[Any], Any]) -> None:
        super().__init__(file, encoding="latin1")
        vars(self).update(find_class=stand_ins.find_class, persistent_load=persistent)


def read_inert(
    source: IO[bytes] | bytes, persistent: Callable[[Any], Any] = lambda _: None, stand_ins: StandIns | None = None
) -> Any:
    """Returns a pickle's content, with stand-ins for its objects. Raises ValueError if it is cut short or damaged."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return _Reader(file, stand_ins or StandIns(), persistent).load()
    except OSError:
        raise
    except Exception as error:  # Damage can provoke any error.
        raise ValueError(f"its pickle is cut short or damaged: {type(error).__name__}") from None


def _bytes_of(value: Any) -> bytes:
    """Returns a pickled value's bytes, which old protocols store as a call that encodes text."""
    if isinstance(value, Inert):
        value = value.arguments[0]
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


def as_dtype(value: Inert) -> np.dtype:
    """Rebuilds a NumPy dtype from its stand-in. Raises ValueError unless it is a type of numbers or booleans."""
    dtype = np.dtype(str(value.arguments[0])).newbyteorder(value.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}")
    return dtype


def as_numbers(value: Any) -> Any:
    """Rebuilds a NumPy array or scalar of numbers from its stand-in. Anything else is returned as it is."""
    if not isinstance(value, Inert) or not value.module.startswith("numpy"):
        return value
    try:
        if value.name == "scalar":
            return np.frombuffer(_bytes_of(value.arguments[1]), as_dtype(value.arguments[0]))[0].item()
        if value.name == "_frombuffer":
            content, dtype, shape, order = value.arguments[:4]
        else:
            _, shape, dtype, is_by_column, content = value.state
            order = "F" if is_by_column else "C"
        return np.frombuffer(_bytes_of(content), as_dtype(dtype)).reshape(shape, order=order).copy()
    except (ValueError, TypeError, LookupError, AttributeError):
        return value


def is_of_omegaconf(value: Any) -> bool:
    return isinstance(value, Inert) and value.module.startswith("omegaconf.")


def as_plain(value: Any) -> Any:
    """Rebuilds numbers, paths, namespaces and the content of OmegaConf's objects, throughout plain containers."""
    if isinstance(value, Inert) and value.module.startswith("pathlib"):
        return Path(*map(str, value.arguments))
    if isinstance(value, Inert) and (value.module, value.name) == ("argparse", "Namespace"):
        return Namespace(**as_plain(value.attributes))
    if is_of_omegaconf(value):
        return as_plain(value.attributes.get("_content", value.attributes.get("_val")))
    if type(value) in (list, tuple):
        return type(value)(map(as_plain, value))
    if isinstance(value, dict) and (not isinstance(value, Inert) or value.name == "AttributeDict"):
        return {key: as_plain(each) for key, each in value.items()}
    return as_numbers(value)


def has_stand_in(value: Any) -> bool:
    """Returns whether a value is a stand-in, or holds one at any depth."""
    if isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert)):
        return True
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict):
        return any(map(has_stand_in, value.values()))
    if isinstance(value, list | tuple | set):
        return any(map(has_stand_in, value))
    return False
