"""Lists what other threads may post to the daemon's inbox. Each message is defined beside the code that posts it."""

from orchestrator.checkpoints.copies.fetching import Fetched
from orchestrator.checkpoints.watch.events import Abandoned, Arrived, HyperparametersRead, Listed, Missed, Scanned
from orchestrator.daemon.actions.health import HealthProblem, Judged
from orchestrator.daemon.actions.hooks import HookFailed
from orchestrator.daemon.actions.mlflow import MlflowProblem
from orchestrator.daemon.actions.statistics import SlicesReady, StandingsReady, StatisticsProblem
from orchestrator.daemon.actions.tensorboard import TensorBoardProblem
from orchestrator.daemon.intake.reloader import Reloaded
from orchestrator.daemon.intake.scanner import Discovered
from orchestrator.daemon.intake.trainer_logs import LogsRead
from orchestrator.daemon.publisher import Published
from orchestrator.daemon.results.checks import VersionReplaced
from orchestrator.daemon.scheduling.ticks import Tick
from orchestrator.protocol.messages import Report

FromScans = Discovered | Listed | Arrived | HyperparametersRead | Missed | Abandoned | Scanned | Fetched
FromActions = HookFailed | MlflowProblem | TensorBoardProblem | StandingsReady | SlicesReady | StatisticsProblem
OnHealth = LogsRead | Judged | HealthProblem
# None only wakes the daemon up.
Message = FromScans | FromActions | OnHealth | Report | Reloaded | VersionReplaced | Tick | Published | None
