"""Runs `Trainer.validate` on a new module for one checkpoint, up to the point that we need.

Hooks that download data, or that follow the last figure, are left out: people save files in those.
"""

import ast
import re
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, chdir, suppress
from dataclasses import dataclass, field
from inspect import getsource, ismethod
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from orchestrator.backends.torch import restoring
from orchestrator.backends.torch.files import TRUST_ADVICE
from orchestrator.backends.torch.lightning import overrides, package_of
from orchestrator.backends.torch.lightning.trainers import make_trainer
from orchestrator.checkpoints.parsers.pickles import as_plain, has_stand_in
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError, OrchestratorError, short_list
from orchestrator.core.usercode import describe_with_location
from orchestrator.runtime.arrays import leaves

USE_THE_NETWORK = "do the same in `data` or `transform`, and have `model` return the network inside it"
_LOSS = re.compile(r"((val|valid|validation)[_/ .-])?loss([_/](val|valid|validation))?")
# Lightning itself writes these entries of a checkpoint.
_OWN_ENTRIES = (
    "hyper_parameters",
    "datamodule_hyper_parameters",
    "hparams_type",
    "datamodule_hparams_type",
    "callbacks",
    "loops",
    "optimizer_states",
    "lr_schedulers",
)


class _FarEnough(Exception):
    """Ends the Trainer's work early."""


def _stop(*_: Any) -> None:
    raise _FarEnough


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _NoBatch:
    """A loader that stops the Trainer when validation has started. Having a length, it is not read ahead."""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return map(_stop, [None])


def _is_lightning_checkpoint(saved: Any) -> bool:
    return isinstance(saved, dict) and "pytorch-lightning_version" in saved


def checkpoint_for(module: Any, saved: Any, path: Path, *, trust: bool) -> dict[str, Any]:
    """Returns the checkpoint as `on_load_checkpoint` needs it. That is empty for a file that Lightning did not save."""
    if not _is_lightning_checkpoint(saved):
        return {}
    checkpoint = as_plain(saved)
    objects = [name for name, each in checkpoint.items() if name not in _OWN_ENTRIES and has_stand_in(each)]
    if not (objects and overrides(module, "on_load_checkpoint")):
        return checkpoint
    if not trust:
        raise EvaluationError(f"its entry {objects[0]!r} holds an object for on_load_checkpoint; {TRUST_ADVICE}")
    return torch.load(path, "cpu", weights_only=False)


def _members_touched_by(hook: Any) -> set[str]:
    """Returns the members of `self` that a hook assigns to, and the methods of `self` that it calls."""
    names = set()
    for node in ast.walk(ast.parse(textwrap.dedent(getsource(hook)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).count(".") == 1:
            names.add(ast.unparse(node.func))
    return {name.removeprefix("self.") for name in names if name.startswith("self.")}


def _member(module: Any, name: str) -> Any:
    """Returns the module's attribute of that dotted name, or None."""
    with suppress(AttributeError):
        return attrgetter(name)(module)
    return None


def _forgive_setup(module: Any) -> None:
    """Lets `setup` fail, as it often does without the trainer's data, unless that leaves a value as it was before."""
    setup = module.setup

    def forgiving(stage: str) -> None:
        before: dict[str, Any] | None = None
        with suppress(OSError, TypeError, SyntaxError):
            before = {name: _member(module, name) for name in _members_touched_by(setup)}
        try:
            setup(stage=stage)
        except Exception:
            if before is None or any(map(ismethod, before.values())):
                raise
            # A member that does not exist yet cannot be used by mistake.
            if any(old is not None and _member(module, name) is old for name, old in before.items()):
                raise

    vars(module).update(setup=forgiving)


@dataclass
class Logged:
    """What a module logs while it validates."""

    # As the Trainer has reduced them over the batches.
    figures: dict[str, Any] = field(default_factory=dict)
    # For each batch: its size, and the loss that its step logged or returned.
    losses: list[tuple[int, Any]] = field(default_factory=list)

    def loss(self) -> float:
        """Returns the loss that was logged for the set, or else the mean of the batches' losses, weighted by size."""
        loss_of_set = _loss_among(self.figures)
        if loss_of_set is not None:
            return float(loss_of_set)
        if not self.losses or not all(isinstance(each, float) for _, each in self.losses):
            raise EvaluationError(f"validation_step gives no `val_loss`, only {short_list(self.figures) or 'nothing'}")
        return sum(size * each for size, each in self.losses) / sum(size for size, _ in self.losses)


def _loss_among(figures: Mapping[str, Any]) -> Any:
    """Returns the figure that is named like a loss, or None. A name with `val` in it comes before a plain `loss`."""
    names = sorted((name for name in figures if _LOSS.fullmatch(name)), key=len, reverse=True)
    return next((figures[name] for name in names if figures[name] is not None), None)


class _Listener:
    """Notes what a module logs, on its way to the Trainer."""

    def __init__(self, module: Any, cleanup: ExitStack) -> None:
        self.logged = Logged()
        self._in_this_step: dict[str, Any] = {}
        self._not_reduced: set[str] = set()
        self._has_logged_a_loss = False
        self.has_seen_all_batches = False
        self._cleanup = cleanup
        self._log = module.log
        vars(module).update(log=self.log)

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        self._in_this_step[name] = value
        if _LOSS.fullmatch(name) and "val" in name:
            self._has_logged_a_loss = True
        if options.get("on_epoch") is False:
            self._not_reduced.add(name)
        self._log(name, value, *arguments, **options)

    def after_step(self, _trainer: Any, _module: Any, returned: Any, batch: Any, *_: Any) -> None:
        """Notes the batch's size, and the loss that its step logged or returned."""
        logged = self._in_this_step
        self._in_this_step = {}
        # What it logs under another name is something else, such as an accuracy.
        if any(returned is each for each in logged.values()):
            returned = None
        figures = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss = _loss_among(figures | logged)
        arrays = leaves(tuple(batch) if isinstance(batch, list) else batch)
        size = len(arrays[0])
        if getattr(loss, "shape", None) == ():
            loss = float(loss)
        self.logged.losses.append((size, loss))

    def after_last_step(self, trainer: Any, module: Any) -> None:
        """Notes the figures, and stops the Trainer if the loss is among them.

        Otherwise the loss may come from the hooks for the end of the set, which then run in a temporary folder.
        """
        self._note_figures(trainer)
        self.has_seen_all_batches = True
        if self._has_logged_a_loss:
            raise _FarEnough
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        self._cleanup.enter_context(chdir(folder))

    def finish(self, trainer: Any, _module: Any) -> None:
        """Notes the final figures, and stops the Trainer."""
        self._note_figures(trainer)
        raise _FarEnough

    def _note_figures(self, trainer: Any) -> None:
        reduced = trainer.callback_metrics.items()
        self.logged.figures = {name: value for name, value in reduced if name not in self._not_reduced}


@dataclass(frozen=True)
class Validation:
    """Validates new modules from `build` with the weights of one checkpoint."""

    build: Callable[[], Any]
    saved: Any
    path: Path
    job: RestoringJob
    # Whether the modules that `build` returns have their weights, as a pickled one has.
    is_restored: bool = False

    def _run(self, module: Any, batches: Iterable[Any], hooks: dict[str, Callable[..., None]]) -> Any:
        """Has a new Trainer restore and validate the module until a hook stops it, and returns that Trainer."""
        checkpoint = checkpoint_for(module, self.saved, self.path, trust=self.job.trust)

        def restore(after_the_hook: Any) -> None:
            if not self.is_restored:
                restoring.restore(module, after_the_hook if checkpoint else self.saved, self.job)

        if overrides(module, "setup"):
            _forgive_setup(module)
        # Lightning 2 refuses a module that has the first release's hook for the end of a set.
        vars(module).update(prepare_data=_nothing, validation_epoch_end=None)
        if not checkpoint:
            vars(module).update(on_load_checkpoint=_nothing)
        if not overrides(module, "validation_step"):
            vars(module).update(validation_step=_nothing)
        # The loops' own progress is of no use here, and its layout differs between releases.
        without_loops = {name: each for name, each in checkpoint.items() if name != "loops"}
        trainer = make_trainer(package_of(type(module)) or "", without_loops, restore, hooks)
        try:
            with warnings.catch_warnings(action="ignore"), suppress(_FarEnough):
                trainer.validate(module, batches, ckpt_path=self.path, verbose=False)
        except OrchestratorError:
            raise
        except Exception as error:
            raise EvaluationError(
                f"Trainer.validate fails; {USE_THE_NETWORK}: {describe_with_location(error)}"
            ) from error
        return trainer

    def started(self, module: Any = None) -> Any:
        """Returns a module as it is just before its first batch. People swap weights in the hooks before that."""
        if module is None:
            module = self.build()
        trainer = self._run(module, _NoBatch(), {})
        trainer.validating = True
        # From here on we call it ourselves, and no loop collects what it logs.
        vars(module).update(log=_nothing, log_dict=_nothing)
        return module

    def over(self, batches: Iterable[Any], before_step: Callable[[Any], None] = _nothing) -> Logged:
        """Validates a new module on these batches, and returns what it logged. `before_step` gets that module."""
        module = self.build()
        with ExitStack() as cleanup:
            listener = _Listener(module, cleanup)
            hooks: dict[str, Callable[..., None]] = {
                "on_validation_batch_start": lambda *_: before_step(module),
                "on_validation_batch_end": listener.after_step,
                "on_validation_epoch_end": listener.after_last_step,
                "on_validation_end": listener.finish,
            }
            try:
                # Lightning would take a list for several loaders.
                self._run(module, iter(batches), hooks)
            except EvaluationError:
                if not listener.has_seen_all_batches:
                    raise
        return listener.logged
