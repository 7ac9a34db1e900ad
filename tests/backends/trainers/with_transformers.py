"""Transformers and PEFT. With `live`, the Trainer trains beside a daemon until that tells it to stop."""

import json
import math
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from cases import await_row, case, fails, scores, write_all

random = np.random.default_rng(0)
WORDS, NAMES, TAGS = (
    ["good", "bad", "film", "very", "not", "playing", "a"],
    ["worse", "better", "even"],
    ["O", "B", "I"],
)
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", "not", "play", "##ing", "a"]
SENTENCES = [random.choice(WORDS, random.integers(1, 9)).tolist() for _ in range(40)]
TEXTS, LABELS = list(map(" ".join, SENTENCES)), random.integers(3, size=40).tolist()
WORD_TAGS = [random.integers(3, size=len(words)).tolist() for words in SENTENCES]
SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "initializer_range": 0.5,
}


def tokeniser():
    return hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(PIECES)})


def bert(kind="BertForSequenceClassification", names=NAMES, **settings):
    labels = {"id2label": dict(enumerate(names))} if names else {}
    return getattr(hf, kind)(hf.BertConfig(vocab_size=len(PIECES), **labels, **SMALL | settings)).eval()


def save(folder, model, processor=None, **options):
    model.save_pretrained(folder, **options)
    (processor or tokeniser()).save_pretrained(folder)
    return model


def write_table(name, **columns):
    if name.endswith(".parquet"):
        pq.write_table(pa.table(columns), name)
    else:
        Path(name).write_text(
            "\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)])
        )
    return name


def own(logits, labels):
    logits, labels = torch.cat(logits).detach(), torch.tensor(labels)
    return {"accuracy": (logits.argmax(1) == labels).float().mean(), "cross_entropy": F.cross_entropy(logits, labels)}


def one_by_one(model, *columns):
    rows = zip(*(columns or [TEXTS]), strict=True)
    return own([model.eval()(**tokeniser()(*row, return_tensors="pt")).logits for row in rows], LABELS)


def examples():
    return [tokeniser()(text) | {"labels": label} for text, label in zip(TEXTS, LABELS, strict=True)]


def trainer_for(model, run, callbacks=(), **settings):
    usual = {"save_steps": 3, "eval_steps": 3, "eval_strategy": "steps", "learning_rate": 0.01, "max_steps": 6}
    arguments = hf.TrainingArguments(run, report_to=[], disable_tqdm=True, use_cpu=True, **usual | settings)
    return hf.Trainer(
        model,
        arguments,
        train_dataset=examples(),
        eval_dataset=examples(),
        processing_class=tokeniser(),
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
        callbacks=list(callbacks),
    )


def logged(trainer):
    entries = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
    return {entry["step"]: {"loss": entry["eval_loss"], "accuracy": entry["eval_accuracy"]} for entry in entries}


@case
def the_trainer_and_its_final_model(run):
    (trainer := trainer_for(bert(), run)).train()
    trainer.save_model()
    found = logged(trainer)
    expected = {"checkpoint-3": found[3], "checkpoint-6": found[6], "model.safetensors": found[6]}
    steps = {"checkpoint-3": 3, "checkpoint-6": 6, "model.safetensors": None}
    keys = {"metrics": ["accuracy", "loss"], "best": {"metric": "loss"}, "summaries": ["metrics", "weights"]}
    return scores(expected, steps, **keys)


@case
def shards_and_numbered_labels(run):
    model = save(run / "m", bert(), max_shard_size=2000)
    assert (run / "m/model.safetensors.index.json").exists()
    return scores(
        {"m": one_by_one(model)}, data=write_table("numbered.parquet", sentence=TEXTS, label=LABELS, idx=range(40))
    )


@case
def texts_cut_as_the_trainer_cut_them(run):
    encoded = (cutting := tokeniser())(TEXTS, truncation=True, max_length=5, padding=True, return_tensors="pt")
    return scores({"m": own([save(run / "m", bert(), cutting)(**encoded).logits], LABELS)})


@case
def label_smoothing(run):
    (trainer := trainer_for(bert(), run, max_steps=3, label_smoothing_factor=0.2)).train()
    return scores({"checkpoint-3": logged(trainer)[3]}, metrics=["accuracy", "loss"])


def last_used_for_a_title(run):
    trainer = trainer_for(bert(), run, max_steps=3)
    trainer.processing_class("a film", truncation=True, max_length=4)
    trainer.train()
    return {"checkpoint-3": logged(trainer)[3]}


@case
def a_cut_that_was_not_the_trainers(run):
    last_used_for_a_title(run)
    return fails("set `max_length`")


@case
def max_length_settles_that(run):
    return scores(last_used_for_a_title(run), metrics=["accuracy", "loss"], max_length=64)


@case
def padded_on_the_left_to_a_length(run):
    (padding := tokeniser()).padding_side = "left"
    encoded = padding(TEXTS, padding="max_length", max_length=24, return_tensors="pt")
    model = gpt("GPT2ForSequenceClassification", id2label=dict(enumerate(NAMES)), pad_token_id=0)
    return scores({"m": own([save(run / "m", model, padding)(**encoded).logits], LABELS)})


@case
def a_model_without_a_mask(run):
    config = hf.FNetConfig(vocab_size=len(PIECES), id2label=dict(enumerate(NAMES)), pad_token_id=0, **SMALL)
    model = save(run / "m", hf.FNetForSequenceClassification(config).eval())
    return scores(
        {"m": own([model(tokeniser()(text, return_tensors="pt").input_ids).logits for text in TEXTS], LABELS)}
    )


@case
def rules_that_only_the_tokenisers_file_has(run):
    from tokenizers import normalizers

    (changed := tokeniser()).backend_tokenizer.normalizer = normalizers.Replace("good", "bad")
    model = save(run / "m", bert(), changed)
    return scores({"m": one_by_one(model, [text.replace("good", "bad") for text in TEXTS])})


def with_another_activation():
    (model := bert()).bert.pooler.activation = torch.nn.ReLU()
    return model


@case
def a_builders_own_change(run):
    model = save(run / "m", with_another_activation())
    return scores({"m": one_by_one(model)}, model="trainer.py:with_another_activation")


def with_positions():
    inputs = dict(tokeniser()(TEXTS, padding=True, return_tensors="pt"))
    return inputs | {"position_ids": inputs["input_ids"] * 2}, LABELS


@case
def inputs_beside_the_tokens(run):
    logits = save(run / "m", bert())(**with_positions()[0]).logits
    return scores({"m": own([logits], LABELS)}, data="trainer.py:with_positions")


@case
def pairs(run):
    table = write_table("pairs.csv", premise=TEXTS, hypothesis=TEXTS[::-1], label=LABELS)
    return scores({"m": one_by_one(save(run / "m", bert()), TEXTS, TEXTS[::-1])}, data=table)


@case
def tokenised_by_a_function(run):
    return scores({"m": one_by_one(save(run / "m", bert()))}, data="trainer.py:loader")


def loader():
    return torch.utils.data.DataLoader(examples(), 7, collate_fn=hf.DataCollatorWithPadding(tokeniser()))


def tagged(run):
    model, logits = save(run / "m", bert("BertForTokenClassification", TAGS)), []
    for words in SENTENCES:
        encoded = tokeniser()(words, is_split_into_words=True, return_tensors="pt")
        logits.append(model(**encoded).logits[0, [encoded.word_to_tokens(at).start for at in range(len(words))]])
    return {"m": own(logits, [tag for tags in WORD_TAGS for tag in tags])}


@case
def tokens_in_lists(run):
    return scores(tagged(run), data=write_table("tags.parquet", tokens=SENTENCES, ner_tags=WORD_TAGS))


@case
def tokens_in_text(run):
    tags = [" ".join(TAGS[tag] for tag in each) for each in WORD_TAGS]
    return scores(
        tagged(run),
        data=write_table("tags.csv", text=TEXTS, labels=tags),
        metrics=["accuracy", "cross_entropy", "loss"],
    )


def gpt(kind="GPT2LMHeadModel", **settings):
    small = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, "bos_token_id": 2, "eos_token_id": 3}
    return getattr(hf, kind)(hf.GPT2Config(vocab_size=len(PIECES), **small, **settings)).eval()


def perplexity(model):
    each = [tokeniser()(text, return_tensors="pt") for text in TEXTS]
    losses = [model.eval()(**encoded, labels=encoded.input_ids).loss.item() for encoded in each]
    return {"perplexity": math.exp(np.average(losses, weights=[encoded.input_ids.numel() - 1 for encoded in each]))}


@case
def causal(run):
    expected = perplexity(save(run / "m", gpt()))
    return scores(
        {"m": expected | {"loss": math.log(expected["perplexity"])}}, metrics=["perplexity", "loss"], batch_size=40
    )


@case
def only_the_completion_counts(run):
    ids, counts = torch.randint(5, 13, (8, 6)), torch.arange(6).expand(8, 6) > 2
    loss = save(run / "m", gpt())(ids, labels=ids.masked_fill(~counts, -100)).loss
    table = write_table("masks.parquet", input_ids=ids.tolist(), completion_mask=counts.int().tolist())
    return scores({"m": {"loss": loss}}, data=table, metrics=["loss"])


@case
def a_decoder_that_classifies_without_padding(run):
    model = save(run / "m", gpt("GPT2ForSequenceClassification", id2label=dict(enumerate(NAMES))))
    return scores({"m": one_by_one(model)})


@case
def regression(run):
    model = save(run / "m", bert(names=["score"]))
    errors = [
        model(**tokeniser()(text, return_tensors="pt")).logits.item() - y for text, y in zip(TEXTS, LABELS, strict=True)
    ]
    table = write_table("stars.csv", text=TEXTS, label=LABELS)
    return scores({"m": dict.fromkeys(("mse", "loss"), np.square(errors).mean())}, data=table, metrics=["mse", "loss"])


def viewed(run):
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    config = hf.ViTConfig(image_size=8, patch_size=4, id2label=dict(enumerate(NAMES)), **SMALL)
    model, paths, logits = save(run / "m", hf.ViTForImageClassification(config).eval(), processor), [], []
    for index, label in enumerate(LABELS):
        (folder := Path("pictures", NAMES[label])).mkdir(parents=True, exist_ok=True)
        paths.append(folder / f"{index}.png")
        Image.fromarray(np.random.default_rng(index).integers(256, size=(9 + index, 12, 3), dtype=np.uint8)).save(
            paths[-1]
        )
        logits.append(model(**processor(Image.open(paths[-1]), return_tensors="pt")).logits)
    return {"m": own(logits, LABELS)}, paths


@case
def image_folders_in_the_models_order(run):
    return scores(viewed(run)[0], data="pictures")


@case
def images_in_a_table(run):
    expected, paths = viewed(run)
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    return scores(expected, data=write_table("pictures.parquet", image=images, label=LABELS))


def edit_weights(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def without_head(weights):
    return {name: each for name, each in weights.items() if "classifier" not in name}


@case
def missing_head(run):
    save(run / "m", bert())
    edit_weights(run / "m/model.safetensors", without_head)
    return fails("missing from the checkpoint: classifier.bias, classifier.weight")


@case
def unused_layer(run):
    save(run / "m", bert(num_hidden_layers=2))
    settings = json.loads((run / "m/config.json").read_text()) | {"num_hidden_layers": 1}
    (run / "m/config.json").write_text(json.dumps(settings))
    return fails(r"unexpected in the checkpoint: bert\.encoder\.layer\.1")


@case
def no_vocabulary(run):
    save(run / "m", bert())
    (run / "m/tokenizer.json").unlink()
    return fails("tokeniser")


@case
def no_tokeniser(run):
    bert().save_pretrained(run / "m")
    return fails("give the Trainer the tokeniser")


@case
def remote_code(run):
    save(run / "m", bert())
    settings = json.loads((run / "m/config.json").read_text())
    (run / "m/config.json").write_text(
        json.dumps(settings | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (run / "m/own.py").write_text("open('sprung', 'w')")
    return fails("names code to run; set trust = true")


def adapted(run, base, kind, task, **settings):
    import peft

    model = kind.from_pretrained(base, **settings)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))
    return save(run / "m", model)


def adapted_classifier(run):
    save(base := Path("bases", run.name), bert("BertForPreTraining", None))
    return adapted(run, base, hf.AutoModelForSequenceClassification, "SEQ_CLS", num_labels=3), base


@case
def adapter(run):
    return scores({"m": one_by_one(adapted_classifier(run)[0])}, classes=NAMES)


@case
def adapter_of_a_prompt(run):
    import peft

    save(base := Path("bases", run.name), bert("BertForPreTraining", None))
    network = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = peft.get_peft_model(network, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    rows = (tokeniser()(text, return_tensors="pt") for text in TEXTS)
    logits = [model.eval()(**row).logits for row in rows]
    save(run / "m", model)
    return scores({"m": own(logits, LABELS)}, classes=NAMES)


@case
def adapter_with_more_tokens(run):
    import peft

    save(base := Path("bases", run.name), gpt())
    (network := hf.AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(len(PIECES) + 2)
    model = peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    return scores({"m": perplexity(save(run / "m", model))}, metrics=["perplexity"])


@case
def adapter_on_a_moved_base(run):
    save("gone", gpt())
    expected = perplexity(adapted(run, "gone", hf.AutoModelForCausalLM, "CAUSAL_LM"))
    shutil.move("gone", "here")
    return scores({"m": expected}, metrics=["perplexity"], base_model="here")


@case
def adapter_that_is_older_than_its_base(run):
    weights = adapted_classifier(run)[1] / "model.safetensors"
    os.utime(weights, (time.time() + 5,) * 2)
    return fails("written after the adapter.*set `base_model`")


@case
def adapter_without_its_base(run):
    shutil.rmtree(adapted_classifier(run)[1])
    return fails("set `base_model`")


@case
def adapter_on_another_base(run):
    adapted_classifier(run)
    save("deeper", bert("BertModel", None, num_hidden_layers=2))
    return fails(r"missing from the checkpoint: .*layer\.1.*lora_A", base_model="deeper")


@case
def adapter_without_its_head(run):
    adapted_classifier(run)
    edit_weights(run / "m/adapter_model.safetensors", without_head)
    return fails("classifier")


def live():
    from orchestrator.callbacks import TransformersEarlyStop

    class Waiting(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            await_row(f"run/checkpoint-{state.global_step}")

    stop = TransformersEarlyStop("run")
    (trainer := trainer_for(bert(), "run", [Waiting(), stop], save_total_limit=1, max_steps=3000)).train()
    Path("live.json").write_text(json.dumps({"scores": logged(trainer), "reason": stop.reason}))


def texts():
    return TEXTS, LABELS


if __name__ == "__main__" and sys.argv[1:]:
    live()
elif __name__ == "__main__":
    torch.manual_seed(0)
    table = write_table("valid.csv", id=range(40), text=TEXTS, label=[NAMES[label] for label in LABELS])
    write_all(data=table, metrics=["accuracy", "cross_entropy"])
