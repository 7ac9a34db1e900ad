"""What users' scripts and configs can depend on. Run on a release, it prints that release's `surface.json`."""

import inspect
import json
import tempfile
from pathlib import Path

import typer

import orchestrator
from orchestrator.cli import app
from orchestrator.config.loading import load_config
from orchestrator.config.versions import Versioner
from orchestrator.evaluation.context import Context
from orchestrator.runtime.dumps import Dump

FILES = {"own.py": "def f():\n    return 1\n", "a.csv": "x,y\n1,2\n", "b.npz": "b", "words.txt": "w", "more/c": "c"}
# Between them, these jobs set every key of the releases so far.
CONFIG = """
[orchestrator]
state_dir = "state"
database = "elsewhere.db"
workers = 2
threads = 1
nice = 5
scan_interval = "1s"
pin_budget = "1GB"
incomplete_timeout = "1m"
hook_timeout = 3
min_free = "1GB"
mlflow = { uri = "http://127.0.0.1:1", experiment = "e" }
executor = "dask"
scheduler = "tls://127.0.0.1:1"
tls = { ca_file = "ca", cert = "cert", key = "key" }

[jobs.least]
watch = "runs/*"
data = "b.npz"
metrics = ["loss", "Accuracy", "ACCURACY"]

[jobs.defaults_spelt_out]
watch = "runs/*"
data = { default = "b.npz" }
metrics = "cer"
blank = -1
seed = 0
predictions = false

[jobs.dataset]
watch = "runs/*"
include = "*.keras"
exclude = ["last*"]
interval = "1m"
select = "latest"
every = 5
repeat = true
max_evaluations = 9
step = 'it(\\d+)'
timeout = 60
memory_limit = "2GB"
stall_timeout = 90
retries = 1
depends_on = ["more", "*.txt"]
seed = 3
best = { metric = "f", mode = "max", keep = 2, dataset = "a" }
early_stop = { patience = 2, min_delta = 0.1 }
on = { result = ["true"], best = ["true"], failure = ["true"], early_stop = "http://127.0.0.1:1/" }
summaries = ["metrics", "images", "activations", "weights", "gradients", "graph"]
dump = "x"
model = "own.py:f"
checkpoint_key = "net"
imports = ["own.py"]
trust = true
inputs = { x = "image" }
output = "0"
signature = "other"
feed = { "keep:0" = 1.0 }
weights = "ema"
data = { b = "own.py:f", a = "a.csv", c = "*.npz" }
metrics = ["mse", "own.py:f", "AUC", "bleu"]
batch_size = 8
max_examples = 80
cache = 0
label = "y"
weight = 2
features = ["x", 1]
logits = false
predictions = true
xla = true
vocabulary = "words.txt"
end_token = "</s>"
separator = ""
ctc = true
blank = 0

[jobs.records]
watch = "runs/*"
data = "missing-*"
features = { x = "float32[2]", y = { dtype = "int64", shape = [] } }
predictions = true

[jobs.episodes]
kind = "episodes"
watch = "runs/*"
env = "own.py:f"
episodes = 4
max_steps = 7
actions = [1, 0]
policy = "own.py:f"
lockstep = 1

[jobs.graph]
kind = "graph"
watch = "runs/*"
build = "own.py:f"
init_ops = "init"
eval_ops = ["update"]
final_ops = { accuracy = "value:0" }
num_evals = 3

[jobs.python]
kind = "python"
watch = "runs/*"
entry = "own.py:f"
params = { levels = [0.1, 2], day = 2024-01-02 }

[jobs.command]
kind = "command"
watch = "runs/*"
command = ["python", "own.py", "{checkpoint}"]

[jobs.sweep]
watch = "runs/*"
subfolders = ["checkpoints"]
hyperparameters = "settings.yaml"
model = "own.py:f"
base_model = "more"
data = "a.csv"
metrics = ["accuracy", { name = "f1", average = "macro", as = "macro" }]
transform = "own.py:f"
image_size = [8, 8]
task = "multiclass"
classes = ["a", "b"]
ignore_label = -1
class_axis = 1
threshold = 0.3
id = "x"
slices = ["x"]
group = "x"

[jobs.agent]
kind = "episodes"
watch = "runs/*"
env = "CartPole-v1"
normalize = "b.npz"
"""


def versions():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "more").mkdir()
        for name, text in (FILES | {"orchestrator.toml": CONFIG}).items():
            Path(folder, name).write_text(text)
        config, versioner = load_config(Path(folder, "orchestrator.toml")), Versioner(Path(folder, "digests"))
        return {name: versioner.version(job, config).id for name, job in config.jobs.items()}


def commands():
    """Each command's arguments in order, its flags, and which of them must be given."""
    return {
        name: {
            "arguments": [each.name for each in command.params if each.param_type_name == "argument"],
            "flags": [flag for each in command.params if each.param_type_name == "option" for flag in each.opts],
            "required": [each.name for each in command.params if each.required],
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def python_names():
    from orchestrator.callbacks import EarlyStop, should_stop

    named = {name: getattr(orchestrator, name) for name in orchestrator.__all__}
    named |= {"EarlyStop": EarlyStop, "should_stop": should_stop}
    for kind in (Context, Dump):
        named |= {f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if not name.startswith("_")}

    def parameters(value):
        if not inspect.isfunction(value) and value is not EarlyStop:
            return []
        found = inspect.signature(value).parameters.values()
        return [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found
        ]

    return {name: parameters(value) for name, value in named.items()}


if __name__ == "__main__":
    print(json.dumps({"versions": versions(), "commands": commands(), "python": python_names()}, indent=1))
