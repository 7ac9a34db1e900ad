"""LightningModules with hooks and callbacks, against `Trainer.validate`."""

import torch
from lightning.pytorch import Trainer
from omegaconf import OmegaConf

from orchestrator.checkpoints.formats.base import TORCH
from orchestrator.core.usercode import import_module

BACKEND = TORCH
CHOICES = {
    "layers": ["__init__", "configure_model", "setup"],
    "hyperparameters": ["arguments", "dict", "omegaconf"],
    "keeps_its_scale": [False, True],
    "swap": [None, "on_validation_start", "on_validation_epoch_start", "callback"],
    "batch_hook": [None, "on_before_batch_transfer", "on_after_batch_transfer"],
    "logging": ["step", "step and epoch", "log_dict", "metric", "end of the epoch"],
    "draws_pictures": [False, True],
    "batch_size": [7, 16, 64],
    "scales_in_the_step": [False] * 15 + [True],
}
SOURCE = """
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

CASE = {case}


def loader():
    return DataLoader(TensorDataset(*torch.load("valid.pt")), batch_size=CASE["batch_size"])


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


class Averaging(Callback):
    shadow = None

    def on_train_batch_end(self, trainer, module, *_):
        now = [each.detach().clone() for each in module.net.parameters()]
        self.shadow = [0.9 * old + 0.1 * new for old, new in zip(self.shadow or now, now)]

    def swap(self, trainer, module):
        for index, each in enumerate(module.net.parameters()):
            each.data, self.shadow[index] = self.shadow[index], each.data

    on_validation_start = on_validation_end = swap

    def state_dict(self):
        return {{"kept": self.shadow}}

    def load_state_dict(self, state):
        self.shadow = state["kept"]


class Base(LightningModule):
    scale = 1.0

    def start(self, sharpness):
        self.sharpness, self.mean, self.losses = sharpness, MeanMetric(), []
        if CASE["layers"] == "__init__":
            self.make_layers()

    def make_layers(self, stage=None):
        if not hasattr(self, "net"):
            self.net, self.teacher = network(), network()

    def swap(self):
        self.net, self.teacher = self.teacher, self.net

    def shift(self, batch, index):
        return batch[0] + (0.1 if self.trainer.training else 0.7), batch[1]

    def forward(self, x):
        return self.net(x * self.scale) * self.sharpness

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        logits = self(batch[0] * 3 if CASE["scales_in_the_step"] else batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())
        match CASE["logging"]:
            case "step":
                self.log("val_loss", loss)
            case "step and epoch":
                self.log("val_loss", loss, on_step=True, on_epoch=True)
            case "log_dict":
                self.log_dict({{"val_loss": loss, "other": loss * 2}})
            case "metric":
                self.mean.update(loss, len(logits))
                self.log("val_loss", self.mean)
            case _:
                self.losses.append(loss)

    def on_validation_epoch_end(self):
        if self.losses:
            self.log("val_loss", torch.stack(self.losses).mean())
            self.losses.clear()
        if CASE["draws_pictures"] and not hasattr(self.trainer, "is_the_trainers"):
            self.logger.experiment.add_image("confusion", None)

    def configure_callbacks(self):
        return [Averaging()] if CASE["swap"] == "callback" else []

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class WithArguments(Base):
    def __init__(self, sharpness=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.start(sharpness)


class WithAConfig(Base):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.start(config["sharpness"])


Module = WithArguments if CASE["hyperparameters"] == "arguments" else WithAConfig
if CASE["layers"] != "__init__":
    setattr(Module, CASE["layers"], Module.make_layers)
if CASE["swap"] not in (None, "callback"):
    setattr(Module, CASE["swap"], Module.swap)
    Module.on_validation_end = Module.swap
if CASE["batch_hook"]:
    setattr(Module, CASE["batch_hook"], Module.shift)
if CASE["keeps_its_scale"]:
    Module.on_save_checkpoint = lambda self, checkpoint: checkpoint.update(scale=self.scale)
    Module.on_load_checkpoint = lambda self, checkpoint: setattr(self, "scale", checkpoint["scale"])


def scaled(x):
    return x * 3
"""
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def trainer():
    made = Trainer(max_epochs=1, num_sanity_val_steps=0, accelerator="cpu", inference_mode=False, **QUIET)
    made.is_the_trainers = True
    return made


def write(folder, random, **case):
    if case["scales_in_the_step"]:
        # Its remedy scores the bare network, so nothing else may lie around that.
        case |= {"keeps_its_scale": False, "swap": None, "batch_hook": None}
    x = torch.randn(45, 4)
    torch.save((x, x[:, :3].argmax(1)), folder / "valid.pt")
    (folder / "made.py").write_text(SOURCE.format(case=case))
    made, sharpness = import_module("made.py", folder), float(random.uniform(0.5, 3))
    argument = {"arguments": sharpness, "dict": {"sharpness": sharpness}}
    argument["omegaconf"] = OmegaConf.create({"base": sharpness, "sharpness": "${base}"})
    module = made.Module(argument[case["hyperparameters"]])
    module.scale = 2.5 if case["keeps_its_scale"] else 1.0
    (fitting := trainer()).fit(module, made.loader())
    fitting.save_checkpoint(folder / "m.ckpt")
    fresh, judge = made.Module(argument[case["hyperparameters"]]), trainer()
    judge.validate(fresh, made.loader(), ckpt_path=folder / "m.ckpt", verbose=False, weights_only=False)
    right = {"accuracy": float(judge.callback_metrics["val_acc"]), "loss": float(judge.callback_metrics["val_loss"])}
    keys = {"model": "made.py:Module", "data": "made.py:loader", "metrics": list(right)}
    if not case["scales_in_the_step"]:
        return "m.ckpt", keys, right, None
    remedy = {"model": "made.py:network", "checkpoint_key": "net", "transform": "made.py:scaled"}
    return "m.ckpt", keys, {"accuracy": right["accuracy"]}, ("`transform`", remedy | {"metrics": ["accuracy"]})
