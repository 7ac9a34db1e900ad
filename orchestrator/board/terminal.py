"""Shows a `Screen` on the terminal until told to stop, and leaves the terminal as it was."""

import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from orchestrator.board.screen import Screen

_FRAME_SECONDS = 0.5
_POLL_SECONDS = 0.1
_KEY = re.compile(r"\x1b[\[O][\d;]*[~A-Za-z]|.", re.DOTALL)
# An escape sequence is named by what follows its first two characters.
_SEQUENCE_NAMES = {
    "A": "up",
    "B": "down",
    "C": "right",
    "D": "left",
    "H": "home",
    "F": "end",
    "1~": "home",
    "4~": "end",
    "5~": "pageup",
    "6~": "pagedown",
    "7~": "home",
    "8~": "end",
}
_CHARACTER_NAMES = {
    "\r": "enter",
    "\n": "enter",
    "\t": "tab",
    "\x1b": "escape",
    "\x7f": "backspace",
    "\x08": "backspace",
}


def can_show_board() -> bool:
    """Returns whether standard output is a capable terminal, with this process in its foreground."""
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    # In the background, as after `start &`, touching the terminal would suspend the process.
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return True


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Makes each key readable as it is pressed, and yields the descriptors to read: none without a terminal."""
    if not sys.stdin.isatty():
        yield []
        return
    descriptor = sys.stdin.fileno()
    before = termios.tcgetattr(descriptor)
    try:
        tty.setcbreak(descriptor)
        # Ctrl-Z is switched off, since it would leave the shell on the wrong screen and the daemon frozen.
        attributes = termios.tcgetattr(descriptor)
        control_characters = attributes[6]
        control_characters[termios.VSUSP] = b"\0"
        termios.tcsetattr(descriptor, termios.TCSANOW, attributes)
        yield [descriptor]
    finally:
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSADRAIN, before)


def _key_name(key: str) -> str:
    if len(key) > 1:
        return _SEQUENCE_NAMES.get(key[2:], "")
    return _CHARACTER_NAMES.get(key, key)


def _read_keys(descriptors: list[int]) -> list[str]:
    """Waits briefly for keys, and returns their names. At the end of the input, it empties `descriptors`."""
    readable, _, _ = select.select(descriptors, [], [], _POLL_SECONDS)
    if not readable:
        return []
    typed = os.read(descriptors[0], 4096).decode(errors="ignore")
    if not typed:
        descriptors.clear()
    return [_key_name(key) for key in _KEY.findall(typed)]


def show(screen: Screen, should_stop: Callable[[], bool]) -> None:
    """Draws the screen and passes keys to it, until it is closed or `should_stop` returns true."""
    console = Console()
    last_frame = None
    last_size = None
    drawn_at = 0.0
    # Each frame overwrites the last in place, and only when it differs, so nothing flickers.
    with (
        _keyboard() as descriptors,
        Live(console=console, screen=True, auto_refresh=False, redirect_stderr=False) as live,
    ):
        keys: list[str] = []
        while not should_stop():
            for key in keys:
                screen.press(key)
            if screen.is_closed:
                return
            size = os.get_terminal_size(sys.stdout.fileno())
            is_resized = size != last_size
            if keys or is_resized or time.monotonic() - drawn_at >= _FRAME_SECONDS:
                console.size = size.columns or 80, size.lines or 24
                frame = Text("\n", no_wrap=True, overflow="crop", end="").join(screen.frame(*console.size))
                if frame != last_frame or is_resized:
                    live.update(frame, refresh=True)
                last_frame = frame
                last_size = size
                drawn_at = time.monotonic()
            keys = _read_keys(descriptors)
