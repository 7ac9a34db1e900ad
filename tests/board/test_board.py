"""The board in a real terminal."""

import math
import re
import shlex
import shutil
import subprocess

import pytest
from rich.cells import cell_len

from orchestrator.board.screen import Screen
from orchestrator.config.document import locate_state
from tests.support.project import COMMAND, wait_for

pytestmark = pytest.mark.slow
needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")


class Terminal:
    def __init__(self, project, width, height):
        self._project = project
        self._tmux("new-session", "-d", "-x", width, "-y", height, "sh")

    def _tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", "tmux.socket", *map(str, arguments)]
        environment = self._project.environment | {"LC_ALL": "C.UTF-8"}
        return subprocess.run(
            command, cwd=self._project.root, env=environment, capture_output=True, text=True, check=True
        ).stdout

    def run(self, arguments, before=""):
        self.press(
            f"stty -g > before; {before} {shlex.join(COMMAND)} {arguments}; stty -g > after; echo status $?", "Enter"
        )

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def resize(self, width, height):
        self._tmux("resize-window", "-x", width, "-y", height)

    def text(self, *options):
        return self._tmux("capture-pane", "-p", *options)

    def shows(self, *parts):
        return wait_for(lambda: (text := self.text()) and all(part in text for part in parts) and text)

    def is_restored(self):
        self.shows("status 0")
        modes = self._tmux("display-message", "-p", "#{alternate_on} #{cursor_flag}").split()
        return (
            modes == ["0", "1"]
            and (self._project.root / "before").read_text() == (self._project.root / "after").read_text()
        )


@pytest.fixture
def eventful(project):
    project.toy_config('retries = 0\nbest = { metric = "score", mode = "max" }', watch="runs/*")
    for step, value in enumerate([0.25, 0.75, math.nan]):
        project.save(step, value, run="runs/run[bold]")
        project.save(step, step / 8, run="runs/実験一", do="ctx.episode(1, 1); ctx.episode(5, 1); print('[red]said')")
    project.save(3, run="runs/実験一", do="assert Path('fixed').exists(), 'a planted fault'")
    return project


@needs_tmux
@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 50)])
def test_the_board_shows_scores_and_failures_and_obeys_its_keys(eventful, width, height):
    daemon = eventful.start()
    eventful.await_count(1, "failed")
    terminal = Terminal(eventful, width, height)
    terminal.run("board")
    lines = terminal.shows("6 done", "1 alert", "a planted fault", "q quit", "score by step").splitlines()
    assert len(lines) == height
    first, second = (
        next(line for line in lines if re.match(rf"[▶ ] {re.escape(name)}", line))
        for name in ("runs/run[bold]", "runs/実験一")
    )
    assert re.search(r"NaN +0\.75 .*▁█!", first)
    assert cell_len(first.partition("not_finite")[0]) == cell_len(second.partition("failed")[0])
    terminal.press("/", "実験", "Enter", "Enter")
    terminal.shows("esc back", "reward by episode", "memory", "CPU", "restore", "╭─ log")
    terminal.press("Escape")
    terminal.shows("enter open")
    eventful.write("fixed", "")
    terminal.press("r")
    terminal.shows("7 done")
    terminal.press("p")
    terminal.shows("p resume")
    terminal.resize(100, 30)
    wait_for(lambda: (now := terminal.text().splitlines()) and "q quit" in now[-1] and len(now) == 30)
    terminal.press("q")
    assert terminal.is_restored()
    assert daemon.poll() is None


@needs_tmux
def test_it_respects_no_color_and_says_when_the_daemon_has_died(eventful):
    daemon, terminal = eventful.start(), Terminal(eventful, 80, 24)
    terminal.run("board", before="NO_COLOR=1")
    terminal.shows("6 done", "score by step")
    assert not re.search(r"\x1b\[([\d;]*;)?(3[0-8]|9[0-7])[;m]", terminal.text("-e"))
    daemon.kill()
    terminal.shows("the daemon has died")


@needs_tmux
def test_start_shows_the_board_and_ctrl_c_restores_the_terminal(eventful):
    terminal = Terminal(eventful, 80, 24)
    terminal.run("start", before="trap : INT;")
    terminal.shows("6 done", "q quit")
    terminal.press("C-c")
    assert terminal.is_restored()
    assert not eventful.status()["daemon"]["running"]


@needs_tmux
@pytest.mark.parametrize(("answer", "runs_on"), [("s", False), ("l", True)])
def test_quitting_under_start_asks_whether_the_daemon_runs_on(eventful, answer, runs_on):
    terminal = Terminal(eventful, 80, 24)
    terminal.run("start")
    terminal.shows("6 done")
    terminal.press("q")
    terminal.shows("s stop the daemon", "l leave it running")
    terminal.press(answer)
    assert terminal.is_restored()
    assert eventful.status()["daemon"]["running"] == runs_on


def screen_of(project):
    screen = Screen(locate_state(project.root / "orchestrator.toml", None), print)

    def after(*keys, size=(80, 24)):
        for key in keys:
            screen.frame(*size)
            screen.press(key)
        return "\n".join(line.plain for line in screen.frame(*size))

    return screen, after


def test_a_dozen_runs_stand_trouble_first_and_by_their_numbers_above_a_chart(project):
    project.toy_config('retries = 0\nbest = { metric = "score", mode = "max" }', watch="runs/*")
    rates = ["1e-05", "3e-4", "0.001", "0.003", "0.01", "0.03", "0.1", "2", "10", "11"]
    for step in range(1, 4):
        for rate in rates:
            project.save(step, 10**step, run=f"runs/lr{rate}")
        project.save(step, math.nan, run="runs/lr7")
        project.save(step, run="runs/lr5", do="print(f'line {ctx.step}'); raise ValueError('planted')")
    project.once(status=1)
    screen, after = screen_of(project)
    text = after()
    assert re.findall(r"^[▶ ] runs/lr(\S+)", text, re.MULTILINE) == ["7", "5", *rates]
    assert text.splitlines()[1].startswith("! runs/lr7: its score has been NaN")
    assert "score by step" in text
    assert not re.search(r"lr[57] .*━", text)
    assert re.findall(r"^[▶ ] runs/lr(\S+)", after("/", *"failinq", "backspace", "g", "enter"), re.MULTILINE) == ["5"]
    assert not screen.is_closed
    assert after("f").count("ValueError: planted") == 3
    assert "line " in after("L", "home")
    assert "log scale" in after("?")
    assert "the last good checkpoint" not in after("a") and "no checkpoint is known to be good" in after()
    assert "log y · score by step" in after("escape", "escape", "end", "y")
    assert re.search(r"\b100\b", after("enter", size=(70, 16)))
    printed = project.run("logs", "runs/lr5").stdout
    assert "line 1" in printed and "runs/lr7" not in printed


def test_it_scrolls_through_200_runs_at_any_size(project):
    project.toy_config(watch="runs/*")
    for run in range(200):
        project.save(1, run=f"runs/{run:03}")
    project.once()
    screen = Screen(locate_state(project.root / "orchestrator.toml", None), print)
    screen.frame(80, 24)
    for key, selected in (("down", "001"), ("end", "199"), ("up", "198"), ("home", "000"), ("enter", "000")):
        screen.press(key)
        for width, height in ((80, 24), (200, 50), (30, 6)):
            lines = screen.frame(width, height)
            assert (len(lines), max(line.cell_len for line in lines)) <= (height, width)
            assert any(line.plain.startswith(f"▶ runs/{selected}") for line in lines)
