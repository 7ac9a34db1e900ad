"""The daemon's main loop: it starts the threads and the workers, and feeds the coordinator from one inbox."""

import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from orchestrator.checkpoints.copies.pins import PinPolicy, Pins, Use
from orchestrator.checkpoints.copies.space import Space
from orchestrator.checkpoints.watch.events import Arrived, Listed, Missed, Scanned
from orchestrator.config.schema import Config
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import drafts
from orchestrator.core.formatting import timestamp
from orchestrator.daemon.actions.health import HealthJudge, HealthProblem
from orchestrator.daemon.actions.hooks import HookRunner
from orchestrator.daemon.actions.mlflow import MlflowExport, MlflowProblem
from orchestrator.daemon.actions.statistics import StatisticsUpdater
from orchestrator.daemon.actions.tensorboard import TensorBoardExport, TensorBoardProblem
from orchestrator.daemon.coordinator import Coordinator, Services
from orchestrator.daemon.intake.job_edits import add_missing_parts
from orchestrator.daemon.intake.reloader import Reloaded, Reloader
from orchestrator.daemon.intake.scanner import Discovered, Scanner, StoredCheckpoints
from orchestrator.daemon.intake.trainer_logs import LogsRead, TrainerLogs
from orchestrator.daemon.messages import Message
from orchestrator.daemon.publisher import Published, Publisher
from orchestrator.daemon.results.checks import VersionReplaced
from orchestrator.daemon.scheduling.planner import Planner
from orchestrator.daemon.scheduling.ticks import Tick, Ticks
from orchestrator.execution import Executor, create_executor, executor_settings
from orchestrator.protocol.messages import Failure, Fault, Report
from orchestrator.statedir import controls
from orchestrator.statedir.ownership import StateReplaced
from orchestrator.statedir.recovery import recover, verify_copies
from orchestrator.statedir.reserve import delete_reserve, make_room_to_write
from orchestrator.store.connection import snapshots
from orchestrator.store.connection.lock import DaemonLock
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import checkpoints, commands, examples, results

_HEARTBEAT_SECONDS = 0.25
_IDLE_HEARTBEAT_SECONDS = 0.5
_PRUNE_SECONDS = 60.0
_HOOK_PATIENCE_WHEN_STOPPED = 2.0
_START_OVER_SECONDS = 1.0


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class ExitMode:
    """Says when the daemon ends by itself: after one pass, after an idle time, or by default never."""

    once: bool = False
    idle_timeout: float | None = None


class Daemon:
    """Owns the inbox, the threads and the executor, and runs the main loop.

    `watching_since` is when it started, or when the daemon did that it takes over from.
    """

    def __init__(self, config: Config, mode: ExitMode, say: Callable[[str], None], watching_since: float) -> None:
        self._watching_since = watching_since
        self._config = config
        self._mode = mode
        self._say = say
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._stop_requested = False
        self._active_at = self._pruned_at = time.monotonic()
        self._pins: Pins | None = None

    def stop(self) -> None:
        """Asks the daemon to stop. It is safe to call from a signal handler and from any thread."""
        self._stop_requested = True
        self._inbox.put(None)

    def stop_when_idle(self, seconds: float) -> None:
        """Makes the daemon end once it has been idle for that long, counted from this call."""
        self._active_at = time.monotonic()
        self._mode = ExitMode(idle_timeout=seconds)

    def run(self, on_ready: Callable[[], None] = _nothing) -> list[str]:
        """Runs until it is stopped or finished. Under `--once`, returns what has failed or was left undone."""
        with DaemonLock(self._config.state) as self._lock:
            while True:
                try:
                    problems = self._serve(on_ready)
                    if problems is not None:
                        return problems
                except StateReplaced as mishap:
                    self._start_over(str(mishap))
                on_ready = _nothing
                self._inbox = queue.SimpleQueue()

    def _serve(self, on_ready: Callable[[], None]) -> list[str] | None:
        """Builds the parts, runs the loop and winds down.

        Returns what `run` does, or None if the daemon must begin again because a run has been renamed.
        """
        with ExitStack() as parts:
            self._assemble(parts)
            self._lock.mark_ready()
            on_ready()
            try:
                self._loop()
                self._wind_down()
            except Exception:
                # A database that is written over gives all sorts of errors.
                if mishap := self._ownership.mishap():
                    raise StateReplaced(mishap) from None
                raise
            if self._renaming:
                self._rename_run(self._renaming)
                return [] if self._stop_requested else None
            return self._coordinator.shortfalls() if self._mode.once else []

    def _rename_run(self, command: commands.Command) -> None:
        answer = controls.answer_to(self._db, self._config.state, command.action, command.target)
        commands.answer(self._db, command.id, answer)
        self._publish_now()
        self._say(f"rename  {answer.text}")

    def _start_over(self, mishap: str) -> None:
        """Prepares to begin again with a replaced state. Raises OrchestratorError if the daemon must end instead."""
        time.sleep(_START_OVER_SECONDS)  # This lets whatever is deleting or copying finish.
        is_project_gone = not self._config.path.exists()
        if is_project_gone:
            mishap = "the project was moved or deleted"
        if is_project_gone or self._stop_requested:
            self._lock.last_word = (
                f"{mishap} while the daemon ran, so it ended; `orchestrator start` goes on with what is there"
            )
            raise OrchestratorError(self._lock.last_word)
        self._lock.renew()
        self._set_trouble("state", f"{mishap} at {timestamp()[:19]}Z, so the daemon started over with what was there")

    def _set_trouble(self, topic: str, message: str | None) -> None:
        """Records a lasting problem in the lock file, or clears it with None, and prints any change."""
        if self._lock.set_trouble(topic, message):
            self._say(f"trouble  {message}" if message else f"recovered  the {topic} is in order again")

    def _on_database_trouble(self, message: str | None) -> None:
        """Reports a write that must wait, and frees room for it. Raises if the daemon should not wait any longer."""
        self._set_trouble("database", message)
        if not message:
            return
        pins = self._pins
        if pins and pins.space.free < pins.space.min_free:
            delete_reserve(self._config.state)
            pins.evict_until(lambda: pins.space.free >= pins.space.min_free)
        if pins and (mishap := self._ownership.mishap()):
            raise StateReplaced(mishap)
        if self._stop_requested or self._closing.is_set():
            raise OrchestratorError(f"stopped while waiting: {message}. The next start takes up what is left")

    def _assemble(self, parts: ExitStack) -> None:
        """Builds and starts the daemon's parts. `parts` closes them in the reverse order."""
        config = self._config
        post = self._inbox.put
        once = self._mode.once
        closing_down = self._closing = threading.Event()
        self._renaming: commands.Command | None = None
        space = Space(config.state.root, config.settings.min_free)
        self._pins = None
        make_room_to_write(config.state)
        parts.enter_context(snapshots.checked_out(config.state))
        db = self._db = parts.enter_context(closing(Database(config.state.database, self._on_database_trouble)))
        self._ownership = recover(db, config, self._say, self._lock.is_ours)
        self._publisher = Publisher(db, config.state, space, self._lock.is_ours, post)
        parts.callback(self._publisher.wait)
        # The planner is made further down, before anything asks these.
        policy = PinPolicy(
            is_stopping=lambda: self._stop_requested or closing_down.is_set(),
            is_due_soon=lambda key: self._planner.is_due_soon(key),
            runnable_jobs=lambda run: self._planner.runnable_jobs(run),
            defer=self._publisher.afterwards if config.state.snapshot else None,
        )
        pins = self._pins = Pins(config.state, config.settings.pin_budget, space, policy)
        self._scanner = Scanner(config, pins, self._known_checkpoints(), post, once=once, unread=self._inbox.qsize)
        self._tensorboard_export = parts.enter_context(closing(TensorBoardExport(config.state, space, post)))
        self._statistics = parts.enter_context(closing(StatisticsUpdater(config.state, space, post)))
        self._mlflow_export = parts.enter_context(closing(MlflowExport(config, post)))
        self._health = parts.enter_context(closing(HealthJudge(config.state, post, self._watching_since)))
        self._hook_runner = HookRunner(
            lambda: self._coordinator.config, post, lambda: self._stop_requested or bool(self._renaming)
        )
        self._ticks = parts.enter_context(closing(Ticks(post)))
        # An edit may replace the executor, so it is looked up at each call.
        services = Services(
            clock=time.monotonic,
            post=post,
            say=self._say,
            fetch=self._scanner.fetch,
            submit=lambda request: self._executor.submit(request),
            cancel=lambda evaluation_id: self._executor.cancel(evaluation_id),
            capacity=lambda: self._executor.capacity(),
            call_hook=self._hook_runner.fire,
            actions=[self._tensorboard_export, self._statistics, self._mlflow_export, self._health],
            afterwards=self._publisher.afterwards,
        )
        self._coordinator: Coordinator = Coordinator(config, db, pins, services, once=once)
        self._planner: Planner = self._coordinator.planner
        self._trainer_logs = parts.enter_context(closing(TrainerLogs(db, self._planner, space, post, once=once)))
        parts.callback(self._clear_scratch)
        self._executor: Executor = create_executor(config, post)
        parts.callback(lambda: self._executor.close())
        parts.callback(self._hook_runner.close, 0)
        parts.enter_context(closing(self._scanner))
        parts.callback(self._closing.set)
        # Pinning starts first, since hashing large data for the jobs' versions can take a while.
        self._scanner.start()
        verify_copies(db, config.state, self._ownership, follows_a_crash=self._lock.follows_a_crash)
        reloader = self._reloader = parts.enter_context(closing(Reloader(config, post)))
        add_missing_parts(db, config, reloader.versioner)
        self._configure(reloader.current, is_first=True)
        # A command that nobody waits for any more must not take effect.
        commands.drop_unanswered(db)
        reloader.start()

    def _clear_scratch(self) -> None:
        if self._lock.is_ours():
            drafts.discard_all(self._config.state.scratch)
            with suppress(OSError):
                self._config.state.scratch.rmdir()

    def _known_checkpoints(self) -> dict[str, StoredCheckpoints]:
        """Returns, by run, the checkpoints that the database takes to be present."""
        known: dict[str, StoredCheckpoints] = defaultdict(StoredCheckpoints)
        for checkpoint in checkpoints.present(self._db):
            known[checkpoint.run].candidates[checkpoint.name] = checkpoint.candidate
            if checkpoint.metadata.is_foreign:
                known[checkpoint.run].unrecognised.add(checkpoint.name)
        return known

    def _configure(self, loaded: Reloaded, *, is_first: bool = False) -> None:
        """Puts a config and its jobs' versions to use in every part."""
        self._loaded = loaded
        self._set_trouble("config", loaded.problem)
        config = self._config = self._switch_executor(loaded.config)
        self._coordinator.configure(config, loaded.versions)
        self._mlflow_export.configure(config.settings.mlflow)
        self._publisher.publish_soon()
        if not is_first:
            self._scanner.configure(config)
        is_new = not any(track.done for track in self._planner.tracks.values())
        self._executor.prepare(config, warm_up=is_new and not self._mode.once)
        if not self._mode.once:
            self._ticks.configure({name: job.interval for name, job in config.jobs.items()})

    def _switch_executor(self, config: Config) -> Config:
        """Replaces the executor if its settings were edited, and returns the config that is in use.

        If the edited executor cannot start, that config has the settings of the last one.
        """
        in_use = executor_settings(self._coordinator.config)
        problem = None
        if executor_settings(config) != in_use:
            try:
                replacement = create_executor(config, self._inbox.put)
            except OrchestratorError as error:
                problem = f"the edited executor is not in use, and the last one runs on: {error}"
                config = replace(config, settings=config.settings.model_copy(update=in_use))
            else:
                self._executor.close()
                self._executor = replacement
        self._set_trouble("executor", problem)
        return config

    def _loop(self) -> None:
        """Handles messages, starts evaluations and keeps the heartbeat, until it is time to wind down."""
        beat_at = -math.inf
        while not self._stop_requested and not self._renaming:
            message = None
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=max(0.0, beat_at - time.monotonic()))
            self._require_lease()
            self._ownership.check()
            self._handle(message)
            self._coordinator.dispatch()
            if time.monotonic() >= beat_at:
                self._heartbeat()
                is_busy = self._planner.is_busy or self._mode.once
                pause = _HEARTBEAT_SECONDS if is_busy else _IDLE_HEARTBEAT_SECONDS
                beat_at = time.monotonic() + pause
            if self._is_finished():
                return

    def _require_lease(self) -> None:
        """Raises StateReplaced or OrchestratorError if this daemon has lost its hold on the state directory."""
        if self._lock.is_ours():
            return
        if not self._config.state.identity.exists():
            raise StateReplaced("the state directory was cleared")
        raise OrchestratorError("a daemon on another machine took this one for dead and goes on, so this one has ended")

    def _on_published(self, event: Published) -> None:
        self._set_trouble("snapshot", event.problem)
        if event.problem and self._pins:
            # A quota may be used up, which the free space does not show.
            self._pins.evict_until(lambda: False, (Use.UNPUBLISHED,))
        self._ownership.count_up_to(event.changes or 0)

    def _publish_now(self) -> None:
        if self._config.state.snapshot:
            self._publisher.wait()
            event = self._publisher.publish_now()
            self._on_published(event)
            self._lock.last_word = event.problem or self._lock.last_word

    def _handle(self, message: Message) -> None:
        """Deals with the daemon's own share of a message, and then hands it to the coordinator."""
        match message:
            case Reloaded():
                self._configure(message)
            case VersionReplaced():
                self._configure(self._loaded)
            case TensorBoardProblem(problem):
                self._set_trouble("export to TensorBoard", problem)
            case MlflowProblem(problem):
                self._set_trouble("export to MLflow", problem)
            case HealthProblem(problem):
                self._set_trouble("watch for alerts", problem)
            case Published():
                self._publisher.finish(message)
                self._on_published(message)
            case Report(outcome=Failure(fault=Fault.STALE)):
                self._reloader.suspect_data()
            case Discovered(problem=problem):
                self._set_trouble("search for runs", problem)
            case Arrived() | Listed(changed=[_, *_]):
                self._active_at = time.monotonic()
        self._coordinator.is_stopping = self._stop_requested or self._closing.is_set()
        self._coordinator.handle(message)
        self._follow_health(message)

    def _follow_health(self, message: Message) -> None:
        """Has a run's logs read after its scans, and its health judged again once its new rows are stored."""
        match message:
            case Scanned():
                self._trainer_logs.scanned(message, self._config)
            case LogsRead(run, news):
                self._coordinator.job_status.logs_read(run, self._trainer_logs.store(message, self._config))
                if news.logs and not news.has_more:
                    self._health.run_changed(run)
            case Arrived(checkpoint):
                self._health.run_changed(checkpoint.run)
            case Missed(run):
                self._health.run_changed(run)

    def _heartbeat(self) -> None:
        """Does the periodic work: upkeep, the user's commands, the jobs' status and the pruning of old rows."""
        jobs = self._planner.jobs
        self._ticks.mend()
        self._set_trouble("disk", self._coordinator.beat())
        self._publisher.beat()
        self._trainer_logs.beat(self._config)
        self._set_trouble("cluster", self._executor.trouble())
        self._executor.tidy({job.version.id for job in jobs.values()})
        for command in commands.unanswered(self._db):
            # Pins, scans and workers all use the run's name, so they must come to rest first.
            if command.action == "rename":
                self._renaming = command
                return
            self._obey(command)
        next_ticks = {name: self._ticks.next_at(name) for name in jobs}
        self._coordinator.job_status.publish(next_ticks, self._executor.waiting_for())
        if time.monotonic() - self._pruned_at > _PRUNE_SECONDS:
            self._pruned_at = time.monotonic()
            self._drop_oldest_rows()

    def _obey(self, command: commands.Command) -> None:
        answer = self._coordinator.obey(command.action, command.target)
        if command.action == "forget" and answer.succeeded:
            self._scanner.forget(command.target)
        commands.answer(self._db, command.id, answer)
        self._publisher.publish_soon()

    def _drop_oldest_rows(self) -> None:
        results.drop_oldest_logs(self._db)
        examples.drop_oldest_records(self._db)

    def _is_finished(self) -> bool:
        """Returns whether the daemon may end by itself, under `--once` or an idle timeout."""
        timeout = self._mode.idle_timeout
        if not self._mode.once and timeout is None:
            return False
        if self._coordinator.has_work():
            self._active_at = time.monotonic()
            return False
        job_status = self._coordinator.job_status
        runs = self._planner.runs
        unscanned = runs.keys() - job_status.scans.keys()
        if not job_status.has_discovered or unscanned or self._planner.arriving & runs.keys():
            return False
        if self._trainer_logs.is_reading:
            return False
        if self._mode.once:
            return not any(job_status.scans[run].undecided for run in runs)
        is_settling = any(job_status.scans[run].settling for run in runs)
        return timeout is not None and not is_settling and time.monotonic() - self._active_at >= timeout

    def _wind_down(self) -> None:
        """Closes the parts in order. What was running returns to the queue, and what had finished is stored."""
        was_stopped = self._stop_requested or self._renaming is not None
        self._closing.set()
        self._scanner.close()
        self._trainer_logs.close()
        self._executor.close()
        self._require_lease()
        self._ownership.check()
        self._drain()
        self._health.close()
        self._drain()
        patience = self._coordinator.config.settings.hook_timeout + 1
        self._hook_runner.close(_HOOK_PATIENCE_WHEN_STOPPED if was_stopped else patience)
        self._tensorboard_export.close()
        self._statistics.close(in_a_hurry=was_stopped)
        self._mlflow_export.close(in_a_hurry=was_stopped)
        self._publisher.wait()
        self._drain()
        self._coordinator.job_status.publish({}, None)
        self._drop_oldest_rows()
        self._ownership.check()
        if not was_stopped:
            self._coordinator.drop_spare_pins()
        self._publish_now()

    def _drain(self) -> None:
        """Handles the messages that are left in the inbox, except those that would bring new work."""
        while not self._inbox.empty():
            message = self._inbox.get()
            if not isinstance(message, Reloaded | VersionReplaced | Tick):
                self._handle(message)
