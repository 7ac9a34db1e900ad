"""Pretrained models that write text, and the loops that their owner would write around `generate`."""

import json
import random
import sys
import time
from pathlib import Path

import transformers

EXAMPLES = 256
BATCH_SIZES = (16, 32, 64, 128, 256)
# The name of each model, its class, what its prompts start with, and the most tokens in an answer.
MODELS = {
    "t5-small": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: ", 96),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", "", 32),
}
_WHO = ("The baker", "My older sister", "A tired driver", "Our new teacher", "The man from the harbour", "Nobody")
_DID = ("opened the window", "sold a red bicycle", "wrote two long letters", "lost the keys", "painted the fence")
_WHEN = ("yesterday", "on Monday", "before the rain began", "late in the evening", "after a long winter", "again")


def write_prompts(start: str) -> list[str]:
    """Returns prompts of one to eight sentences. Most are short, as in real data."""
    draw = random.Random(0)
    prompts = []
    for count in draw.choices(range(1, 9), weights=(8, 6, 4, 3, 2, 1, 1, 1), k=EXAMPLES):
        sentences = [" ".join(map(draw.choice, (_WHO, _DID, _WHEN))) + "." for _ in range(count)]
        prompts.append(start + " ".join(sentences))
    return prompts


def main(folder: Path, title: str) -> None:
    """Writes a checkpoint and the data, whose references are the answers of one prompt at a time.

    It prints what it has found, and then the time of a batched pass for each line that it reads.
    """
    name, kind, start, most_tokens = MODELS[title]
    model = getattr(transformers, kind).from_pretrained(name, dtype="float32")
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    model.save_pretrained(folder / "model")
    tokeniser.save_pretrained(folder / "model")
    has_encoder = model.config.is_encoder_decoder
    tokeniser.padding_side = "right" if has_encoder else "left"
    tokeniser.pad_token = tokeniser.pad_token or tokeniser.eos_token
    prompts = write_prompts(start)

    def answer_all(size: int) -> tuple[float, list[str]]:
        began = time.perf_counter()
        answers = []
        for first in range(0, len(prompts), size):
            batch = tokeniser(prompts[first : first + size], padding=True, return_tensors="pt")
            written = model.generate(**batch, max_new_tokens=most_tokens, do_sample=False)
            new = written if has_encoder else written[:, batch.input_ids.shape[1] :]
            answers += tokeniser.batch_decode(new, skip_special_tokens=True)
        return time.perf_counter() - began, [answer.strip() for answer in answers]

    alone, answers = answer_all(1)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in zip(prompts, answers, strict=True)]
    (folder / "data.json").write_text(json.dumps(rows))
    size = min(BATCH_SIZES, key=lambda size: answer_all(size)[0])
    print(json.dumps({"alone": alone, "size": size, "most_tokens": most_tokens}), flush=True)
    for _ in sys.stdin:
        print(answer_all(size)[0], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3])
