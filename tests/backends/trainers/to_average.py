"""Runs of PyTorch's family to average. With `check`, it reads each average with the trainer's own loader."""

import argparse
import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
import transformers
from torch import nn

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
TOKENS = (X.abs() * 3).long().clamp(max=9)


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


class Lit(lightning.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = build()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=10, **sizes))


def steps(model, forward):
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.05)
    for step in (1, 2, 3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(forward(model), Y).backward()
        optimiser.step()
        yield step, optimiser


def train():
    import peft

    np.savez("numbers.npz", x=X, y=Y)
    np.savez("tokens.npz", input_ids=TOKENS, y=Y)
    Path("runs/torch").mkdir(parents=True)
    for step, optimiser in steps(model := build(), lambda model: model(X)):
        saved = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "step": step}
        saved |= {"losses": torch.rand(step), "rng": torch.get_rng_state(), "args": argparse.Namespace(rate=0.05)}
        torch.save(saved, f"runs/torch/{step}.pt")
    saving = lightning.pytorch.callbacks.ModelCheckpoint("runs/lightning", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], logger=False, accelerator="cpu")
    trainer.fit(Lit(), torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 30))
    for step, _ in steps(model := bert(), lambda model: model(TOKENS).logits):
        model.save_pretrained(f"runs/transformers/step-{step}", max_shard_size="2KB")
    model.save_pretrained("base")
    model = transformers.BertForSequenceClassification.from_pretrained("base")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    for step, _ in steps(model, lambda model: model(TOKENS).logits):
        model.save_pretrained(f"runs/adapter/step-{step}")


def load_torch(path):
    saved = torch.load(path, weights_only=False)
    model = build()
    model.load_state_dict(saved["model"])
    torch.optim.Adam(model.parameters()).load_state_dict(saved["optimiser"])
    assert saved["args"].rate == 0.05
    return model


def check():
    loaders = {
        "torch": load_torch,
        "lightning": Lit.load_from_checkpoint,
        "transformers": transformers.AutoModelForSequenceClassification.from_pretrained,
    }
    for name, load in loaders.items():
        card = json.loads(Path(name, "card.json").read_text())
        states = [load(path).state_dict() for path in sorted(Path("runs", name).iterdir())]
        average = load(Path(name, card["checkpoint"])).eval()
        for key, tensor in average.state_dict().items():
            values = [state[key].numpy() for state in states]
            expected = np.mean(values, 0) if tensor.is_floating_point() else values[-1]
            np.testing.assert_allclose(tensor, expected, rtol=1e-5, atol=1e-7)
        logits = average(TOKENS).logits if name == "transformers" else average(X)
        loss = nn.functional.cross_entropy(logits, Y).item()
        np.testing.assert_allclose(card["scores"]["cross_entropy"]["value"], loss, rtol=1e-4)


if __name__ == "__main__":
    check() if sys.argv[1:] == ["check"] else train()
