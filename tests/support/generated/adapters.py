"""Adapters across methods, heads and padding, against the Trainer's predictions with PEFT's own loader."""

import math

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers as hf
from sklearn.metrics import accuracy_score, log_loss

hf.logging.disable_progress_bar()
BACKEND = "orchestrator.backends.torch.transformers.backend"
CHOICES = {
    "family": ["bert", "roberta", "gpt2", "llama"],
    "head": ["SEQ_CLS", "SEQ_CLS", "TOKEN_CLS", "CAUSAL_LM"],
    "method": ["lora", "dora", "rslora", "lora with biases", "ia3", "loha", "lokr", "vera", "prompt", "prefix"],
    "padding": ["own token", "end token", "added token"],
    "side": ["right", "left"],
    "classes": [2, 3, 5],
}
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "good", "bad", "film", "very", "not", "long", "a", "the"]
CLASSES = {
    "SEQ_CLS": hf.AutoModelForSequenceClassification,
    "TOKEN_CLS": hf.AutoModelForTokenClassification,
    "CAUSAL_LM": hf.AutoModelForCausalLM,
}
# By family: the projections of attention, and that of the feed-forward part.
LAYERS = {
    "bert": (["query", "value"], "intermediate.dense"),
    "roberta": (["query", "value"], "intermediate.dense"),
    "gpt2": (["c_attn"], "c_fc"),
    "llama": (["q_proj", "v_proj"], "down_proj"),
}


def save_base(folder, family):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 8}
    tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1 if "bert" in family else None}
    config = hf.AutoConfig.for_model(family, vocab_size=len(WORDS), max_position_embeddings=40, **sizes, **tokens)
    (hf.AutoModel if "bert" in family else hf.AutoModelForCausalLM).from_config(config).save_pretrained(folder)


def make_tokeniser(padding, side):
    rules = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    rules.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    rules.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    token = {"own token": "<pad>", "end token": "</s>", "added token": "[PAD]"}[padding]
    return hf.PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="</s>", pad_token=token, padding_side=side)


def settings_for(method, family, head):
    attention, forward = LAYERS[family]
    usual = {"task_type": head, "target_modules": attention}
    if method in ("prompt", "prefix"):
        kind = peft.PromptTuningConfig if method == "prompt" else peft.PrefixTuningConfig
        return kind(task_type=head, num_virtual_tokens=2)
    if method == "ia3":
        return peft.IA3Config(task_type=head, target_modules=[*attention, forward], feedforward_modules=[forward])
    if method in ("loha", "lokr", "vera"):
        return {"loha": peft.LoHaConfig, "lokr": peft.LoKrConfig, "vera": peft.VeraConfig}[method](r=2, **usual)
    bias = "all" if "biases" in method else "none"
    return peft.LoraConfig(r=2, use_dora=method == "dora", use_rslora=method == "rslora", bias=bias, **usual)


def load_base(folder, head, classes, tokeniser):
    """As tutorials do it."""
    network = CLASSES[head].from_pretrained(folder, **{} if head == "CAUSAL_LM" else {"num_labels": classes})
    if len(tokeniser) > len(WORDS):
        network.resize_token_embeddings(len(tokeniser), mean_resizing=False)
    network.config.pad_token_id = tokeniser.pad_token_id
    return network


def predicted(model, tokeniser, examples, head, batch_size):
    arguments = hf.TrainingArguments(
        "out", report_to=[], use_cpu=True, disable_tqdm=True, per_device_eval_batch_size=batch_size
    )
    collator = hf.DataCollatorWithPadding if head == "SEQ_CLS" else hf.DataCollatorForTokenClassification
    found = hf.Trainer(model, arguments, collator(tokeniser)).predict(examples)
    logits = found.predictions[0] if isinstance(found.predictions, tuple) else found.predictions
    if head == "CAUSAL_LM":
        return logits[:, :-1], found.label_ids[:, 1:]
    return logits, found.label_ids


def write(folder, random, family, head, method, padding, side, classes):
    if "bert" in family:
        head, padding, side = head.replace("CAUSAL_LM", "TOKEN_CLS"), "own token", "right"
    # PEFT itself lacks these combinations, or gives outputs for the prompt's tokens too.
    if (method in ("prompt", "prefix") and head != "SEQ_CLS") or (method in ("loha", "lokr") and family == "gpt2"):
        method = "lora"
    method = "prompt" if method == "prefix" and family != "bert" else method
    save_base(base := folder / "base", family)
    tokeniser = make_tokeniser(padding, side)
    model = peft.get_peft_model(load_base(base, head, classes, tokeniser), settings_for(method, family, head))
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight) * 0.3
    model.save_pretrained(folder / "m")
    tokeniser.save_pretrained(folder / "m")

    sentences = [random.choice(WORDS[4:], random.integers(2, 9)).tolist() for _ in range(24)]
    examples, table = [dict(tokeniser(" ".join(words))) for words in sentences], {"text": map(" ".join, sentences)}
    if head == "SEQ_CLS":
        labels = table["label"] = random.integers(classes, size=len(sentences)).tolist()
    elif head == "TOKEN_CLS":
        table = {"tokens": sentences, "tags": [random.integers(classes, size=len(each)).tolist() for each in sentences]}
        labels = [[-100, *tags] for tags in table["tags"]]
    else:
        labels = [each["input_ids"] for each in examples]
    pq.write_table(pa.table({name: list(column) for name, column in table.items()}), folder / "valid.parquet")

    loaded = peft.PeftModel.from_pretrained(load_base(base, head, classes, tokeniser), folder / "m")
    examples = [each | {"labels": label} for each, label in zip(examples, labels, strict=True)]
    # With padding on the left, or a prompt before it, the Trainer's own figures depend on the batch's longest text.
    is_alone = side == "left" or method in ("prompt", "prefix")
    logits, true = predicted(loaded, tokeniser, examples, head, 1 if is_alone else 8)
    logits, true = logits[true != -100], true[true != -100]
    entropy = log_loss(true, torch.tensor(logits).double().softmax(-1), labels=np.arange(logits.shape[-1]))
    right = {"accuracy": accuracy_score(true, logits.argmax(-1)), "cross_entropy": entropy}
    right = {"perplexity": math.exp(entropy)} if head == "CAUSAL_LM" else right
    return "m", {"data": "valid.parquet", "metrics": list(right)}, right, None
