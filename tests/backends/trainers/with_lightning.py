"""Lightning. With `live`, it trains beside a daemon until that tells it to stop."""

import json
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric
from torchmetrics.functional.classification import multiclass_accuracy

from cases import await_row, case, fails, scores, write_all

random = np.random.default_rng(0)
DATA = TensorDataset(torch.tensor(random.normal(size=(70, 4))).float(), torch.tensor(random.integers(3, size=70)))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def loader():
    return DataLoader(DATA, batch_size=16)


class Classifier(LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.criterion = network(), nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return self.criterion(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        logits = self(batch[0])
        self.log("val_loss", self.criterion(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.get("rate", 0.05))


def own(logged, loss="cross_entropy"):
    return {loss: float(logged["val_loss"]), "accuracy": float(logged["val_acc"])}


def train(run, *more, module=None):
    trainer = Trainer(max_epochs=2, callbacks=[callbacks.ModelCheckpoint(run, "m"), *more], **QUIET)
    trainer.fit(module or Classifier(), loader(), loader())
    return trainer.callback_metrics


@case
def whole_module(run):
    return scores({"m.ckpt": own(train(run), "loss")}, {"m.ckpt": 10}, metrics=["loss", "accuracy"])


@case
def just_the_network(run):
    return scores({"m.ckpt": own(train(run))}, model="trainer.py:network")


@case
def averaged_or_not(run):
    train(run, callbacks.WeightAveraging())
    return fails('state_dict, current_model_state; .* or weights = "ema" for the averages in state_dict')


@case
def averaged(run):
    return scores({"m.ckpt": own(train(run, callbacks.WeightAveraging()))}, weights="ema")


class Sharpened(Classifier):
    def __init__(self, factor=1.0, folder=None):
        super().__init__()
        self.save_hyperparameters()

    def forward(self, x):
        return self.net(x) * self.hparams.factor


def sharpened(hyperparameters):
    return Sharpened(hyperparameters["factor"])


@case
def arguments_from_the_checkpoint(run):
    return scores({"m.ckpt": own(train(run, module=Sharpened(3.0, run)))}, model="trainer.py:Sharpened")


@case
def hyperparameters_without_a_logger(run):
    return scores({"m.ckpt": own(train(run, module=Sharpened(3.0)))}, model="trainer.py:sharpened")


class WithHooks(Classifier):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def on_after_batch_transfer(self, batch, index):
        x, y = batch
        return x * 3 + (torch.randn_like(x) if self.trainer.training else 0), y

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, index):
        self.outputs.append(logits := self(batch[0]))
        self.mean(self.criterion(logits, batch[1]), len(logits))
        self.log("val_loss", self.mean)
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())


@case
def hooks_and_a_metric_object(run):
    expected = own(train(run, module=WithHooks()), "loss")
    return scores({"m.ckpt": expected}, model="trainer.py:WithHooks", metrics=["loss", "accuracy"])


class ScalesInItsStep(Classifier):
    def validation_step(self, batch, index):
        self.log("val_acc", accuracy := (self(batch[0] * 3).argmax(1) == batch[1]).float().mean())
        return accuracy


@case
def inputs_that_only_the_step_scales(run):
    train(run, module=ScalesInItsStep())
    return fails("validation_step changes the inputs", model="trainer.py:ScalesInItsStep")


@case
def a_returned_accuracy_is_no_loss(run):
    train(run, module=ScalesInItsStep())
    return fails("gives no `val_loss`, only val_acc", model="trainer.py:ScalesInItsStep", metrics=["loss"])


class KeepsItsScale(Classifier):
    scale = 1.0

    def forward(self, x):
        return self.net(x * self.scale)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = np.float64(self.scale)

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


@case
def state_that_a_hook_restores(run):
    (module := KeepsItsScale()).scale = 4.0
    return scores({"m.ckpt": own(train(run, module=module))}, model="trainer.py:KeepsItsScale")


class HasATeacher(Classifier):
    def __init__(self):
        super().__init__()
        self.teacher = network()


class SwapsForValidation(HasATeacher):
    def swap(self):
        self.net, self.teacher = self.teacher, self.net

    on_validation_start = on_validation_end = swap


@case
def weights_swapped_once_for_the_set(run):
    expected = own(train(run, module=SwapsForValidation()), "loss")
    return scores({"m.ckpt": expected}, model="trainer.py:SwapsForValidation", metrics=["loss", "accuracy"])


class ValidatesItsTeacher(HasATeacher):
    def validation_step(self, batch, index):
        self.log("val_loss", self.criterion(self.teacher(batch[0]), batch[1]))
        self.log("val_acc", (self.teacher(batch[0]).argmax(1) == batch[1]).float().mean())


@case
def a_step_that_runs_another_network(run):
    train(run, module=ValidatesItsTeacher())
    return fails("validation_step runs teacher.*`checkpoint_key`", model="trainer.py:ValidatesItsTeacher")


@case
def that_network_by_its_key(run):
    expected = own(train(run, module=ValidatesItsTeacher()))
    return scores({"m.ckpt": expected}, model="trainer.py:network", checkpoint_key="teacher")


class SwapsInItsStep(HasATeacher):
    def validation_step(self, batch, index):
        trained = deepcopy(self.net.state_dict())
        self.net.load_state_dict(self.teacher.state_dict())
        super().validation_step(batch, index)
        self.net.load_state_dict(trained)


@case
def a_step_that_loads_other_weights(run):
    train(run, module=SwapsInItsStep())
    return fails("with other weights.*`checkpoint_key`", model="trainer.py:SwapsInItsStep")


class HeadInItsStep(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.head.weight.data = -10 * torch.eye(3)

    def validation_step(self, batch, index):
        self.log("val_acc", (self.head(self(batch[0])).argmax(1) == batch[1]).float().mean())


@case
def a_step_that_adds_a_head(run):
    train(run, module=HeadInItsStep())
    return fails("in Lightning's validate.*`model`", model="trainer.py:HeadInItsStep", data="trainer.py:whole_set")


def whole_set():
    return DATA.tensors


class SavesWhatItLikes(Classifier):
    def spring(self, *_, **__):
        if self.trainer.state.fn != "fit":
            Path("sprung").touch()

    def validation_step(self, batch, index):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())
        return self.criterion(self(batch[0]), batch[1])

    prepare_data = on_validation_epoch_end = on_validation_end = teardown = spring


@case
def hooks_that_save_files_and_a_loss_that_is_returned(run):
    train(run, module=(module := SavesWhatItLikes()))
    loss = nn.functional.cross_entropy(module.eval()(DATA.tensors[0]), DATA.tensors[1])
    return scores({"m.ckpt": {"loss": loss}}, model="trainer.py:SavesWhatItLikes", metrics=["loss"])


def blunt():
    return Sharpened()


@case
def built_with_another_hyperparameter(run):
    train(run, module=Sharpened(3.0))
    return fails("another factor.*set `model`", model="trainer.py:blunt")


@case
def built_with_another_that_changes_nothing(run):
    expected = own(train(run, module=Sharpened(1.0, "elsewhere")), "loss")
    return scores({"m.ckpt": expected}, model="trainer.py:blunt", metrics=["loss", "accuracy"])


class TakesItsScaleInSetup(KeepsItsScale):
    def setup(self, stage):
        self.scale = 2.0 if stage == "fit" else self.trainer.datamodule.scale

    on_load_checkpoint = LightningModule.on_load_checkpoint


@case
def a_hook_that_fails_before_it_sets_a_value(run):
    train(run, module=TakesItsScaleInSetup())
    return fails("Trainer.validate fails.*`model`", model="trainer.py:TakesItsScaleInSetup")


class CountsItsData(Classifier):
    def setup(self, stage):
        self.count = 0 if stage == "fit" else len(self.trainer.datamodule.train_dataloader())


@case
def a_hook_that_fails_and_leaves_nothing_behind(run):
    return scores({"m.ckpt": own(train(run, module=CountsItsData()))}, model="trainer.py:CountsItsData")


class AddsAPrior(Classifier):
    def validation_step(self, batch, index):
        self.log("val_acc", ((self(batch[0]) + torch.tensor([9.0, 0, 0])).argmax(1) == batch[1]).float().mean())


@case
def a_step_that_changes_the_outputs(run):
    train(run, module=AddsAPrior())
    keys = {"model": "trainer.py:AddsAPrior", "data": "trainer.py:whole_set", "metrics": ["cross_entropy"]}
    return fails("accuracy is .* in Lightning's validate", **keys)


class LogsTheMeanRecall(Classifier):
    def validation_step(self, batch, index):
        self.log("val_acc", multiclass_accuracy(self(batch[0]), batch[1], 3))


@case
def another_measure_under_the_name_of_accuracy(run):
    train(run, module=(module := LogsTheMeanRecall()))
    accuracy = (module.eval()(DATA.tensors[0]).argmax(1) == DATA.tensors[1]).float().mean()
    return scores({"m.ckpt": {"accuracy": accuracy}}, model="trainer.py:LogsTheMeanRecall")


class FromAConfig(Classifier):
    def __init__(self, config):
        super(Classifier, self).__init__()
        self.save_hyperparameters(config)
        self.factor, self.criterion = config.head.factor, nn.CrossEntropyLoss()

    def configure_model(self):
        self.net = getattr(self, "net", None) or network()

    def forward(self, x):
        return self.net(x) * self.factor


@case
def omegaconf_and_layers_made_late(run):
    from omegaconf import OmegaConf

    config = OmegaConf.create({"sharpness": 3.0, "head": {"factor": "${sharpness}"}})
    return scores({"m.ckpt": own(train(run, module=FromAConfig(config)))}, model="trainer.py:FromAConfig")


class Shifting(LightningDataModule):
    def val_dataloader(self):
        return loader()

    train_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, index):
        return batch[0] + (1 if self.trainer.training else 2), batch[1]


def shifted():
    return Shifting().val_dataloader()


@case
def hooks_of_a_data_module(run):
    trainer = Trainer(max_epochs=1, callbacks=[callbacks.ModelCheckpoint(run, "m")], **QUIET)
    trainer.fit(Classifier(), Shifting())
    return scores({"m.ckpt": own(trainer.callback_metrics)}, data="trainer.py:shifted")


def live():
    from orchestrator.callbacks import LightningEarlyStop

    class Noting(Callback):
        def on_train_epoch_start(self, trainer, module):
            if saving.best_model_path:
                await_row(Path(saving.best_model_path).relative_to(Path.cwd()))

        def on_validation_end(self, trainer, module):
            measured[trainer.global_step] = own(trainer.callback_metrics)

    measured, saving, stop = {}, callbacks.ModelCheckpoint("run"), LightningEarlyStop("run")
    trainer = Trainer(max_epochs=2000, callbacks=[saving, Noting(), stop], num_sanity_val_steps=0, **QUIET)
    trainer.fit(Classifier(), loader(), loader())
    Path("live.json").write_text(json.dumps({"scores": measured, "reason": stop.reason}))


if __name__ == "__main__" and sys.argv[1:]:
    live()
elif __name__ == "__main__":
    write_all(model="trainer.py:Classifier", data="trainer.py:loader", metrics=["accuracy", "cross_entropy"])
