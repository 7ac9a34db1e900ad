"""Plain PyTorch."""

import argparse
import json
import os
import pathlib
import sys
from collections import OrderedDict
from copy import deepcopy

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from cases import case, fails, scores, write_all

random = np.random.default_rng(0)
X = torch.tensor(random.normal(size=(70, 4)), dtype=torch.float32)
Y = torch.tensor(random.integers(3, size=70))
IMAGES = torch.tensor(random.random((70, 2, 6, 6)), dtype=torch.float32)
TOKENS = torch.tensor(random.integers(9, size=(70, 5)))


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.5))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        assert "tensorflow" not in sys.modules
        return self.head(self.body(x))


def trained(model=None, x=X):
    model = model or Net()
    model.optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(3):
        F.cross_entropy(model(x), Y).backward()
        model.optimiser.step()
    return model


def own(model, *x, y=Y):
    with torch.no_grad():
        logits = model.eval()(*(x or [X]))
    return {"accuracy": (logits.argmax(1) == y).float().mean(), "cross_entropy": F.cross_entropy(logits, y)}


def saved(run, model, *x, **keys):
    torch.save(model.state_dict(), run / "m.pt")
    return scores({"m.pt": own(model, *x)}, **keys)


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


@case
def every_container(run):
    a, b, c, d, e, f = (trained() for _ in range(6))
    extras = {"args": argparse.Namespace(out=pathlib.Path("x")), "best": np.float64(0.5), "rng": torch.get_rng_state()}
    extras |= {"numpy_rng": np.random.get_state(), "loss": torch.tensor(0.3), "device": torch.device("cpu")}
    torch.save(
        {"model": a.state_dict(), "optimizer": a.optimiser.state_dict(), "step": np.int64(30), **extras}, run / "a.pt"
    )
    torch.save({"net": b.state_dict(), "epoch": 4}, run / "old.pth", _use_new_zipfile_serialization=False)
    save_file(c.state_dict(), run / "c.safetensors", {"step": "7"})
    torch.save((d.state_dict(), d.optimiser.state_dict()), run / "epoch_2", pickle_protocol=4)
    names = {name: f"e-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(e.state_dict())}
    for shard in set(names.values()):
        save_file({name: each for name, each in e.state_dict().items() if names[name] == shard}, run / shard)
    (run / "e.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    (run / "step_9").mkdir()
    save_file(f.state_dict(), run / "step_9/model.safetensors")
    for name in ("optimizer.pt", "step_9/optimizer.bin", "adam_state.pt"):
        torch.save(f.optimiser.state_dict(), run / name)
    steps = {"a.pt": 30, "old.pth": 4, "c.safetensors": 7, "epoch_2": 2, "e.safetensors.index.json": None, "step_9": 9}
    return scores(dict(zip(steps, map(own, (a, b, c, d, e, f)), strict=True)), steps)


@case
def wrappers_prefixes(run):
    models = {f"{prefix}pt": trained() for prefix in ("module.", "_orig_mod.", "module._orig_mod.")}
    for name, model in models.items():
        torch.save(prefixed(name[:-2], model), run / name)
    return scores({name: own(model) for name, model in models.items()})


@case
def parts_saved_apart(run):
    model = trained()
    torch.save({"body": model.body.state_dict(), "head": model.head.state_dict()}, run / "m.pt")
    return scores({"m.pt": own(model)})


@case
def half_precision(run):
    model = trained().bfloat16()
    torch.save(model.state_dict(), run / "m.pt")
    return scores({"m.pt": own(model.float())})


@case
def renamed_layer(run):
    torch.save({name.replace("head", "fc"): each for name, each in Net().state_dict().items()}, run / "m.pt")
    return fails(r"missing from the checkpoint: head\.weight.*unexpected in the checkpoint: fc\.weight")


@case
def missing_head(run):
    torch.save(prefixed("module.body.", Net().body), run / "m.pt")
    return fails(r"missing from the checkpoint: head\.weight, head\.bias;")


@case
def other_width(run):
    torch.save(Net(9).state_dict(), run / "m.pt")
    return fails(r"body\.0\.weight is \(9, 4\) in the checkpoint but \(8, 4\)")


@case
def unused_weight(run):
    torch.save(prefixed("model.", Net()) | {"temperature": torch.ones(1)}, run / "m.pt")
    return fails("unexpected in the checkpoint: temperature")


def two(run):
    model, average = trained(), trained()
    torch.save(
        {"model": model.state_dict(), "model_ema": prefixed("module.", average) | {"n_averaged": torch.tensor(2)}},
        run / "m.pt",
    )
    return {"m.pt": own(model)}, {"m.pt": own(average)}


@case
def a_layer_named_like_a_part_of_training(run):
    torch.save(Net().state_dict() | prefixed("scaler.", nn.Linear(4, 4)), run / "a.pt")
    torch.save(Net().state_dict() | prefixed("metric_head.", nn.Linear(4, 4)), run / "b.pt")
    return fails("(scaler|metric_head).weight")


@case
def a_pickled_module_beside_its_averages(run):
    torch.save({"model": trained(), "ema": trained().state_dict()}, run / "m.pt")
    return fails("2 sets of weights that fit the model: model, ema")


class Settings:
    class Model:
        width = 8


@case
def a_nested_class_beside_the_weights(run):
    torch.save({"model": (model := trained()).state_dict(), "settings": Settings.Model()}, run / "m.pt")
    return scores({"m.pt": own(model)})


class Switched(Net):
    is_doubled = False

    def get_extra_state(self):
        return {"is_doubled": np.True_}

    def set_extra_state(self, state):
        self.is_doubled = state["is_doubled"]

    def forward(self, x):
        return (super().forward(x) * (2 if self.is_doubled else 1)).squeeze(), None


@case
def extra_state_a_loss_of_none_and_a_last_batch_of_one(run):
    torch.save((model := Switched().eval()).state_dict(), run / "m.pt")
    loss = F.cross_entropy(Net.forward(model, X) * 2, Y).item()
    return scores({"m.pt": {"cross_entropy": loss}}, model="trainer.py:Switched", batch_size=23)


def with_indices():
    return DataLoader(TensorDataset(X, Y, torch.arange(70)), 16)


@case
def an_index_is_no_weight(run):
    saved(run, trained())
    return fails("a third item, which would be taken for weights", data="trainer.py:with_indices")


@case
def two_candidates(run):
    two(run)
    return fails("2 sets of weights that fit the model: model, model_ema.module; set `checkpoint_key`")


@case
def one_chosen(run):
    return scores(two(run)[0], checkpoint_key="model")


@case
def averages(run):
    return scores(two(run)[1], weights="ema")


@case
def no_averages(run):
    saved(run, Net())
    return fails("stores no moving averages", weights="ema")


@case
def no_model(run):
    saved(run, Net())
    return fails('add model = "file.py:build"', model=None)


class Trap:
    def __reduce__(self):
        return os.system, ("touch sprung",)


@case
def code_in_a_pickle(run):
    torch.save({"model": Net().state_dict(), "note": Trap()}, run / "zip.pt")
    torch.save({"model": Net().state_dict(), "note": Trap()}, run / "old.pt", _use_new_zipfile_serialization=False)
    return fails("would call posix.system; set trust = true")


def whole(run):
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))
    torch.save(model, run / "m.pt")
    return {"m.pt": own(model)}


@case
def whole_model(run):
    whole(run)
    return fails("pickles a whole model", model=None)


@case
def whole_model_trusted(run):
    return scores(whole(run), model=None, trust=True)


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embedding, self.out = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.out.weight = self.embedding.weight if tie else self.out.weight

    def forward(self, tokens):
        return self.out(self.embedding(tokens).mean(1))[:, :3]


@case
def tied_weights_and_ids_in_a_table(run):
    save_model(model := Tied(), run / "m.safetensors")
    np.savetxt("ids.csv", np.column_stack([TOKENS, Y]), "%d", ",", header="a,b,c,d,e,y", comments="")
    return scores({"m.safetensors": own(model, TOKENS)}, model="trainer.py:Tied", data="ids.csv")


@case
def untied_in_the_file(run):
    torch.save(Tied(tie=False).state_dict(), run / "m.pt")
    return fails("ties out.weight to embedding.weight", model="trainer.py:Tied")


def loader():
    return DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True, num_workers=1)


class Examples(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"features": X[index], "label": int(Y[index]), "name": f"n{index}"}


@case
def data_loader(run):
    return saved(run, trained(), data="trainer.py:loader")


@case
def dataset_of_dicts(run):
    return saved(run, trained(), data="trainer.py:Examples", id="name", batch_size=9)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 3), nn.Embedding(9, 3)

    def forward(self, amounts, tokens):
        return {"logits": self.a(amounts) + self.b(tokens).sum(1), "hidden": amounts}


@case
def inputs_by_name(run):
    torch.save((model := TwoInputs()).state_dict(), run / "m.pt")
    np.savez("named.npz", tokens=TOKENS, amounts=X.double(), y=Y)
    loss = F.cross_entropy(model(X, TOKENS)["logits"], Y).item()
    return scores({"m.pt": {"cross_entropy": loss}}, model="trainer.py:TwoInputs", data="named.npz")


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(2, 3, 3), nn.Linear(48, 3)

    def forward(self, x):
        x -= 0.5
        return self.out(self.conv(x).view(len(x), -1))


@case
def view_and_change_in_place(run):
    np.savez("images.npz", x=IMAGES, y=Y)
    models = {name: Viewing() for name in ("1.pt", "2.pt")}
    for name, model in models.items():
        torch.save(model.state_dict(), run / name)
    expected = {name: own(model, IMAGES.clone()) for name, model in models.items()}
    return scores(expected, model="trainer.py:Viewing", data="images.npz", batch_size=8)


class Caching(Net):
    folded = None

    def forward(self, x):
        self.folded = self.head.weight * 2 if self.folded is None else self.folded
        return self.body(x) @ self.folded.T


@case
def what_a_model_caches_is_not_kept(run):
    models = {name: Caching() for name in ("1.pt", "2.pt")}
    for name, model in models.items():
        torch.save(model.state_dict(), run / name)
    return scores({name: own(model) for name, model in models.items()}, model="trainer.py:Caching")


def segmenter():
    return nn.Conv2d(2, 6, 1)


def segmentation(run):
    torch.save((model := segmenter()).state_dict(), run / "m.pt")
    np.savez("masks.npz", x=IMAGES, y=(masks := torch.tensor(np.random.default_rng(1).integers(6, size=(70, 6, 6)))))
    return {"m.pt": own(model, IMAGES, y=masks)}, {"model": "trainer.py:segmenter", "data": "masks.npz"}


@case
def several_axes_fit(run):
    return fails("set `class_axis`", **segmentation(run)[1])


@case
def axis_given(run):
    expected, keys = segmentation(run)
    return scores(expected, class_axis=1, **keys)


def small_cnn():
    return nn.Sequential(
        OrderedDict(conv=nn.Conv2d(3, 4, 3), pool=nn.MaxPool2d(2), flat=nn.Flatten(), out=nn.Linear(36, 2))
    )


def scaled(x):
    return x / 255


@case
def image_folders(run):
    pixels = random.integers(256, size=(10, 13, 11, 3), dtype=np.uint8)
    for index, each in enumerate(pixels):
        (folder := pathlib.Path("pets", ("cat", "dog")[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(folder / f"{index}.png")
    shrunk = np.stack([Image.fromarray(each).resize((8, 8), Image.Resampling.BILINEAR) for each in pixels])
    x = torch.tensor(shrunk).permute(0, 3, 1, 2) / 255
    torch.save((model := small_cnn()).state_dict(), run / "m.pt")
    keys = {"model": "trainer.py:small_cnn", "data": "pets", "image_size": [8, 8], "transform": "trainer.py:scaled"}
    return scores({"m.pt": own(model, x, y=torch.arange(10) % 2)}, summaries=["metrics", "images"], **keys)


def with_weight_norm(norm=nn.utils.parametrizations.weight_norm):
    return nn.Sequential(norm(nn.Linear(4, 3)))


@case
def names_that_a_layer_translates(run):
    older = with_weight_norm(nn.utils.weight_norm)
    torch.save({"model": older.state_dict(), "epoch": 3}, run / "m.pt")
    return scores({"m.pt": own(older)}, model="trainer.py:with_weight_norm")


@case
def a_folder_for_each_checkpoint(run):
    models = {f"checkpoint_00000{step}/checkpoint.pt": trained() for step in (1, 2)}
    for name, model in models.items():
        (run / name).parent.mkdir()
        torch.save(model.state_dict(), run / name)
    expected = {name: own(model) for name, model in models.items()}
    return scores(expected, dict(zip(models, (1, 2), strict=True)), subfolders="checkpoint_*")


def threads(y_true, y_pred):
    return torch.get_num_threads()


@case
def functions_and_diagnostics(run):
    torch.save((model := trained()).state_dict(), run / "m.pt")
    expected = {"SparseCategoricalAccuracy": own(model)["accuracy"]}
    keys = {
        "summaries": ["metrics", "weights", "activations", "gradients"],
        "dump": ["head"],
        "best": {"metric": "accuracy"},
    }
    pathlib.Path("norm").write_text(str(model.head.weight.norm().item()))
    return scores({"m.pt": expected}, metrics=["accuracy", *expected], **keys)


@case
def not_finite(run):
    model = Net()
    model.body[1].running_var[0] = -1
    torch.save(model.state_dict(), run / "m.pt")
    return scores({"m.pt": {}})


@case
def tensorflows_data(run):
    saved(run, Net())
    pathlib.Path("of_tensorflow.py").write_text("import tensorflow")
    return fails("never imports TensorFlow, so give the data as arrays", data="of_tensorflow.py:data")


def factory():
    model = Net()

    def evaluate(ctx):
        ctx.restore(model)
        return {"accuracy": (model(X).argmax(1) == Y).float().mean()}

    return evaluate


@case
def restored_by_own_code(run):
    torch.save({"state_dict": prefixed("module.", model := trained()), "global_step": 12}, run / "m.pt")
    keys = {"kind": "python", "entry": "trainer.py:factory", "model": None, "data": None, "metrics": None}
    return scores({"m.pt": {"accuracy": own(model)["accuracy"]}}, {"m.pt": 12}, summaries=["weights"], **keys)


def policy():
    return nn.Linear(4, 2)


@case
def episodes(run):
    import gymnasium

    torch.save((model := policy()).state_dict(), run / "m.pt")
    env, steps = gymnasium.make("CartPole-v1"), 0
    for seed in range(10):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, _, *ends, _ = env.step(int(model(torch.tensor(observation)).argmax()))
            steps, is_over = steps + 1, any(ends)
    keys = {"kind": "episodes", "env": "CartPole-v1", "model": "trainer.py:policy", "data": None, "metrics": None}
    return scores({"m.pt": {"reward_mean": steps / 10}}, **keys)


def sized(hyperparameters):
    return Net(hyperparameters["width"])


@case
def with_hyperparameters(run):
    (run / "config.json").write_text('{"width": 5}')
    save_file(deepcopy(model := trained(Net(5))).state_dict(), run / "model.safetensors")
    return scores({"model.safetensors": own(model)}, model="trainer.py:sized")


class KeepsItsFeatures(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        self.features = x * 1
        return self.features


def in_order():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(2000.0)[:, None]), batch_size=16)


@case
def a_fair_sample_of_a_loader(run):
    torch.save(KeepsItsFeatures().state_dict(), run / "m.pt")
    keys = {"model": "trainer.py:KeepsItsFeatures", "data": "trainer.py:in_order", "metrics": ["mean"]}
    return scores({"m.pt": {"mean": np.random.RandomState(0).permutation(2000)[:100].mean()}}, max_examples=100, **keys)


def bending():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))


@case
def an_activation_that_the_model_lacks(run):
    (model := bending())(X)
    torch.save(model.state_dict(), run / "m.pt")
    (run / "hparams.yaml").write_text("net: {activation: Tanh}")
    return fails("net.activation = 'Tanh'.*set `model`", model="trainer.py:bending")


if __name__ == "__main__":
    torch.manual_seed(0)
    np.savez("valid.npz", x=X, y=Y)
    write_all(model="trainer.py:Net", data="valid.npz", metrics=["accuracy", "cross_entropy"])
