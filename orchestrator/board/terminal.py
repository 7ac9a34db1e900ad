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
_NAMES = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "1~": "home", "4~": "end"}
_NAMES |= {"5~": "pageup", "6~": "pagedown", "7~": "home", "8~": "end"}
_SINGLE = {"\r": "enter", "\n": "enter", "\t": "tab", "\x1b": "escape", "\x7f": "escape", " ": "pagedown"}


def can_show_board() -> bool:
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    # In the background, as after `start &`, touching the terminal would suspend the process.
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return True


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    if not sys.stdin.isatty():
        yield []
        return
    descriptor = sys.stdin.fileno()
    before = termios.tcgetattr(descriptor)
    try:
        tty.setcbreak(descriptor)
        # Suspended, the board would leave the shell on the wrong screen, and the daemon frozen.
        attributes = termios.tcgetattr(descriptor)
        attributes[6][termios.VSUSP] = b"\0"
        termios.tcsetattr(descriptor, termios.TCSANOW, attributes)
        yield [descriptor]
    finally:
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSADRAIN, before)


def _keys(sources: list[int]) -> list[str]:
    if not select.select(sources, [], [], _POLL_SECONDS)[0]:
        return []
    typed = os.read(sources[0], 4096).decode(errors="ignore")
    if not typed:
        sources.clear()
    return [_NAMES.get(key[2:], "") if len(key) > 1 else _SINGLE.get(key, key) for key in _KEY.findall(typed)]


def show(screen: Screen, should_stop: Callable[[], bool]) -> None:
    """Returns when `q` is pressed, or `should_stop` says so."""
    console, shown, drawn_at, size = Console(), None, 0.0, None
    # Each frame overwrites the last in place, and only when it differs, so nothing flickers.
    with _keyboard() as sources, Live(console=console, screen=True, auto_refresh=False, redirect_stderr=False) as live:
        keys: list[str] = []
        while not should_stop() and "q" not in keys:
            for key in keys:
                screen.press(key)
            now = os.get_terminal_size(sys.stdout.fileno())
            if keys or now != size or time.monotonic() - drawn_at >= _FRAME_SECONDS:
                console.size = now.columns or 80, now.lines or 24
                frame = Text("\n", no_wrap=True, overflow="crop", end="").join(screen.frame(*console.size))
                if frame != shown or now != size:
                    live.update(frame, refresh=True)
                shown, size, drawn_at = frame, now, time.monotonic()
            keys = _keys(sources)
