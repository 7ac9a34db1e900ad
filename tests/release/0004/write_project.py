"""Trains a small project and has the second release score it, which gave `project.tar.gz`.

With that release on the import path, in an empty folder whose path and host name may be published:

    python write_project.py && tar czf project.tar.gz --owner=0 --group=0 --exclude=project.tar.gz .
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

CONFIG = """
[jobs.sweep]
watch = "sweep/*"
model = "sized.py:build"
data = "valid.npz"
metrics = ["accuracy", "cross_entropy"]
slices = ["plan"]
id = "name"
predictions = true
best = { metric = "accuracy", keep = 2 }
early_stop = { patience = 50 }

[jobs.torch]
watch = "runs/torch"
model = "nets.py:plain"
data = { train = "test.npz", valid = "valid.npz" }
metrics = ["accuracy"]

[jobs.lightning]
watch = "runs/lightning"
model = "nets.py:Scaled"
data = "shifted.npz"
metrics = ["accuracy"]
best = { metric = "accuracy", keep = 1 }

[jobs.modules]
kind = "command"
watch = "runs/modules"
command = ["sh", "-c", 'echo {\\"ndcg\\": 0.{step}}', "--password", "made-up-argument"]
best = { metric = "ndcg", mode = "max" }
"""
SIZED = """
import keras

def build(hyperparameters):
    assert hyperparameters["hf_token"] == "made-up-token"
    hidden = keras.layers.Dense(hyperparameters["width"], "tanh")
    return keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(3, "softmax")])
"""
NETS = """
import lightning, torch

def plain():
    return torch.nn.Linear(4, 3)

class Scaled(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.mean = plain(), 0.0

    def forward(self, x):
        return self.net(x - self.mean)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mean"] = self.mean

    def on_load_checkpoint(self, checkpoint):
        self.mean = checkpoint["mean"]
"""
TRAIN_WITH_KERAS = """
import json, keras, numpy as np, pathlib, sized

data = np.load("test.npz")
for run in sorted(pathlib.Path("sweep").iterdir()):
    keras.utils.set_random_seed(0)
    settings = json.loads((run / "params.json").read_text())
    model = sized.build(settings)
    model.compile(keras.optimizers.SGD(settings["lr"]), "sparse_categorical_crossentropy")
    saving = keras.callbacks.ModelCheckpoint(f"{run}/epoch-{{epoch}}.weights.h5", save_weights_only=True)
    model.fit(data["x"], data["y"], epochs=4, verbose=0, callbacks=[saving])
"""
TRAIN_WITH_TORCH = """
import sys
sys.modules["tensorflow"] = None
import lightning, nets, numpy as np, os, torch

torch.manual_seed(0)
x, y = (torch.from_numpy(np.load("test.npz")[name]) for name in "xy")
model = nets.plain()
optimiser = torch.optim.SGD(model.parameters(), 0.5)
os.makedirs("runs/torch")
for step in range(1, 5):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimiser.step()
    torch.save({"model": model.state_dict(), "step": step}, f"runs/torch/step-{step}.pt")

module, shifted = nets.Scaled(), x + torch.tensor([3.0, 0, 0, 0])
module.mean = shifted.mean(0)
saving = lightning.pytorch.callbacks.ModelCheckpoint("runs/lightning", save_top_k=-1)
trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], logger=False, enable_progress_bar=False)
trainer.fit(module, torch.utils.data.DataLoader(list(zip(shifted, y)), batch_size=30))
"""


def write_data():
    random = np.random.default_rng(0)
    for name in ("test", "valid"):
        x = random.normal(size=(90, 4)).astype("float32")
        y = x[:, :3].argmax(1)
        columns = {"plan": np.where(x[:, 3] > 0, "pro", "free"), "name": [f"{name}-{row}" for row in range(90)]}
        np.savez_compressed(f"{name}.npz", x=x, y=y, **(columns if name == "valid" else {}))
    np.savez_compressed("shifted.npz", x=x + np.float32([3, 0, 0, 0]), y=y)


def write_settings():
    for width, rate in ((2, 0.01), (8, 0.1), (8, 0.5)):
        run = Path(f"sweep/w{width}_lr{rate}")
        run.mkdir(parents=True)
        secrets = {"hf_token": "made-up-token", "db": {"password": "made-up-password"}}
        (run / "params.json").write_text(json.dumps({"width": width, "lr": rate, "max_tokens": 64, **secrets}))


def write_modules():
    """As Sentence Transformers lays a model out. This release left the subfolder out of its copies."""
    from safetensors.numpy import save_file

    for step in (1, 2):
        folder = Path(f"runs/modules/checkpoint-{step}")
        (folder / "2_Dense").mkdir(parents=True)
        for name in ("model.safetensors", "2_Dense/model.safetensors"):
            save_file({"weight": np.full((2, 2), step, "float32")}, folder / name)
        (folder / ".notes").write_text("hidden")
        (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def python(*arguments):
    subprocess.run([sys.executable, "-B", *arguments], check=True)


def main():
    for name, text in {"orchestrator.toml": CONFIG, "sized.py": SIZED, "nets.py": NETS}.items():
        Path(name).write_text(text)
    write_data()
    write_settings()
    python("-c", TRAIN_WITH_KERAS)
    python("-c", TRAIN_WITH_TORCH)
    write_modules()
    # This run is forgotten again below.
    shutil.copytree("sweep/w2_lr0.01", "sweep/forgotten")
    settings = {"width": 2, "hf_token": "made-up-token", "api_key": "made-up-forgotten " * 1000}
    Path("sweep/forgotten/params.json").write_text(json.dumps(settings))
    Path("later").mkdir()
    shutil.move("runs/torch/step-4.pt", "later")
    python("-m", "orchestrator", "start", "--once")
    python("-m", "orchestrator", "export", "best", "--job", "sweep", "-o", "ship", "--test", "test.npz")
    shutil.rmtree("sweep/forgotten")
    python("-m", "orchestrator", "forget", "sweep/forgotten", "--yes")
    # The trainers have cleaned up since. The winner lives on only as a kept copy.
    winner = json.loads(Path("ship/card.json").read_text())
    Path(winner["run"], winner["checkpoint"]).unlink()
    Path("runs/torch/step-1.pt").unlink()


if __name__ == "__main__":
    main()
