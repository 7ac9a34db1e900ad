"""Real trainers that log as their tutorials do. `NAME.json` gets what the library reads back of each."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas
import torch
from torch.utils.data import DataLoader, TensorDataset

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]


def examples(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())


def validation():
    return DataLoader(examples(200, 1), 50)


def shifted_validation():
    x, y = examples(200, 1).tensors
    return DataLoader(TensorDataset(x + 5, y), 50)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, _):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def from_table(path, run, step):
    table = pandas.read_csv(path, float_precision="round_trip")
    names = [name for name in table if name not in (step, "epoch")]
    source = str(path.relative_to(run))
    return [
        (
            source,
            name,
            int(row[step]),
            None if "epoch" not in row or np.isnan(row["epoch"]) else row["epoch"],
            row[name],
        )
        for _, row in table.iterrows()
        for name in names
        if not np.isnan(row[name])
    ]


def from_events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = []
    for path in run.rglob("*tfevents*"):
        events = EventAccumulator(str(path), {"scalars": 0}).Reload()
        for tag in events.Tags()["scalars"]:
            rows += [(str(path.relative_to(run)), tag, each.step, None, each.value) for each in events.Scalars(tag)]
    return rows


def with_lightning(run):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    loggers = [CSVLogger(run, flush_logs_every_n_steps=1), TensorBoardLogger(run, "events")]
    saving = ModelCheckpoint(run, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=4, logger=loggers, callbacks=saving, log_every_n_steps=3, accelerator="cpu")
    trainer.fit(Classifier(), DataLoader(examples(200, 0), 20), validation())
    return from_table(next(run.rglob("metrics.csv")), run, "step") + from_events(run)


def with_transformers(run):
    import transformers

    tokeniser = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    data = [tokeniser(word) | {"label": label} for label, word in enumerate(WORDS[-2:])] * 8
    cadence = {"max_steps": 9, "save_steps": 3, "eval_steps": 3, "logging_steps": 1, "save_total_limit": 2}
    transformers.Trainer(
        transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(WORDS), **sizes)),
        transformers.TrainingArguments(str(run), eval_strategy="steps", report_to="none", **cadence),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokeniser,
    ).train()
    source = "checkpoint-9/trainer_state.json"
    history = transformers.TrainerState.load_from_json(run / source).log_history
    return [
        (source, name, entry["step"], entry["epoch"], value)
        for entry in history
        for name, value in entry.items()
        if name not in ("step", "epoch")
    ]


def with_sb3(run):
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
    from stable_baselines3.common.logger import configure

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0)
    agent.set_logger(configure(str(run), ["csv"]))
    evaluating = EvalCallback(gymnasium.make("CartPole-v1"), eval_freq=100, log_path=str(run))
    agent.learn(256, [evaluating, CheckpointCallback(64, str(run))])
    arrays = np.load(run / "evaluations.npz")
    evaluations = [
        ("evaluations.npz", name, int(step), None, values.mean())
        for name, key in (("eval/mean_reward", "results"), ("eval/mean_ep_length", "ep_lengths"))
        for step, values in zip(arrays["timesteps"], arrays[key], strict=True)
    ]
    return from_table(run / "progress.csv", run, "time/total_timesteps") + evaluations


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        run = Path("runs", name)
        Path(f"{name}.json").write_text(json.dumps(globals()[f"with_{name}"](run)))
