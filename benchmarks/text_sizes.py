"""Writes a Llama of a given size with random weights, an adapter on it, and prompts. Its answers run to their limit."""

import json
import sys
from pathlib import Path

import peft
import transformers

from benchmarks.text_peer import write_prompts

# The shapes of SmolLM2-135M, Qwen2.5-0.5B and Llama-3.2-1B.
_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_SHAPES = {
    "135M": (50_257, 576, 1536, 30, 9, 3),
    "500M": (151_936, 896, 4864, 24, 14, 2),
    "1.2B": (128_256, 2048, 8192, 16, 32, 8),
}


def main(folder: Path, size: str) -> None:
    config = transformers.LlamaConfig(**dict(zip(_NAMES, _SHAPES[size], strict=True)), tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    adapter = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    adapter.save_pretrained(folder / "adapter")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder / "adapter")
    rows = [{"prompt": prompt, "completion": " Nobody knows why."} for prompt in write_prompts("")[:64]]
    (folder / "data.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
