"""Checkpoints in the safetensors layout that say what their score is, and a job that obeys them."""

import json
from textwrap import dedent

JOB = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

def factory(**params):
    def evaluate(ctx):
        raw = ctx.checkpoint.read_bytes()
        content = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"]
        while content.get("until") and not Path(content["until"]).exists():
            ctx.progress(1, 2)
            time.sleep(0.01)
        scores = {"score": content["value"]}
        exec(content.get("do", ""), globals() | {"ctx": ctx, "scores": scores})
        return scores.get("instead", scores)
    return evaluate
"""


def content(value, size=0, **more):
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"value": value, **more}, "padding": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


def save(path, value, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content(value, **more))
    return path


def table(name, watch="run", keys=""):
    interval = "" if "interval" in keys else "interval = 0"
    fixed = f'kind = "python"\nentry = "toy_job.py:factory"\ninclude = "*.safetensors"\n{interval}'
    return f"[jobs.{name}]\nwatch = {json.dumps(watch)}\n{fixed}\n{dedent(keys)}\n"
