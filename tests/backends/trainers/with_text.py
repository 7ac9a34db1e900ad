"""Models that write text, trained by TRL and by Seq2SeqTrainer. Each expected answer comes from `generate` alone."""

import gzip
import json
import os
import random
from pathlib import Path

os.environ["HF_DATASETS_OFFLINE"] = "1"

import sacrebleu
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from cases import case, fails, scores, write_all

WORDS = ["red", "blue", "green", "cat", "dog", "fox", "owl", "elk"]
PIECES = ["<pad>", "</s>", "<unk>", "<mask>", "<user>", "<assistant>", "<system>", "=", *WORDS]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
draw = random.Random(0)
SOURCES = [" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(21)]
TARGETS = [" ".join(source.split()[: 1 + len(source) % 3]) for source in SOURCES]
PAIRS = list(zip(SOURCES, TARGETS, strict=True))
USUAL = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "learning_rate": 0.02}
USUAL |= {"max_steps": 12, "save_steps": 6, "eval_steps": 6, "eval_strategy": "steps", "per_device_eval_batch_size": 4}


def tokeniser(ends_texts=False):
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(PIECES)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends_texts:
        core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(PIECES), initializer_range=0.3, eos_token_id=1, bos_token_id=None, **sizes)
    return hf.LlamaForCausalLM(config)


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(PIECES), eos_token_id=1, bos_token_id=1, **sizes))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(PIECES), decoder_start_token_id=0, **sizes))


def write_lines(name, rows):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def alone(model, prompts, **options):
    """Each prompt's answer, with room for the longest reference and its end."""
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        written = model.eval().generate(input_ids=ids, **{"max_new_tokens": 4, "do_sample": False} | options)[0]
        new = written if model.config.is_encoder_decoder else written[len(prompt) :]
        answers.append(tokeniser().decode(new, skip_special_tokens=True).strip())
    return answers


def of_answers(run, name, answers):
    Path(f"{run.name}.{name}.json").write_text(json.dumps(answers))
    return {"chrf": sacrebleu.corpus_chrf(answers, [TARGETS]).score}


def of_checkpoints(run, trainer, load, prompts, **options):
    trainer.train()
    expected = {}
    for entry in trainer.state.log_history:
        if "eval_loss" in entry:
            name = f"checkpoint-{entry['step']}"
            answers = alone(load(run / name), prompts, **options) if prompts else None
            expected[name] = {"loss": entry["eval_loss"]} | (of_answers(run, name, answers) if answers else {})
    return expected


def tuned(run, rows, prompts, rank=2, **settings):
    import datasets
    import peft
    import trl

    if not Path("base").exists():
        llama().save_pretrained("base")

    def base():
        return hf.AutoModelForCausalLM.from_pretrained("base")

    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        base(),
        trl.SFTConfig(str(run), **USUAL, **settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokeniser(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear"),
    )
    return of_checkpoints(run, trainer, lambda path: peft.PeftModel.from_pretrained(base(), path), prompts)


def turn(role, content):
    return {"role": role, "content": content}


def chat_prompts(conversations):
    return [tokeniser().apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in conversations]


COMPLETIONS = [{"prompt": f"{source} =", "completion": f" {target}"} for source, target in PAIRS]
PROMPTS = [tokeniser()(row["prompt"])["input_ids"] for row in COMPLETIONS]
ASKED = [[turn("user", "owl"), turn("assistant", "elk")] * (n % 2) + [turn("user", s)] for n, s in enumerate(SOURCES)]
CHATS = [{"messages": [*asked, turn("assistant", target)]} for asked, target in zip(ASKED, TARGETS, strict=True)]


@case
def completions(run):
    return scores(tuned(run, COMPLETIONS, PROMPTS), data=write_lines("completions.jsonl", COMPLETIONS))


@case
def completions_that_the_trainer_cut_or_dropped(run):
    return scores(tuned(run, COMPLETIONS, PROMPTS, rank=3, max_length=8), data="completions.jsonl")


@case
def messages(run):
    return scores(tuned(run, CHATS, chat_prompts(ASKED)), data=write_lines("chats.jsonl.gz", CHATS))


@case
def only_the_assistant_counts(run):
    return scores(tuned(run, CHATS, chat_prompts(ASKED), assistant_only_loss=True), data="chats.jsonl.gz")


@case
def completions_as_messages_in_a_saved_dataset(run):
    import datasets

    rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in CHATS]
    splits = {"train": datasets.Dataset.from_list(rows[:2]), "validation": datasets.Dataset.from_list(rows)}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 1, "validation": 2})
    return scores(tuned(run, rows, chat_prompts(ASKED)), data="saved")


@case
def plain_texts_get_their_end(run):
    rows = [{"text": source} for source in SOURCES]
    return scores(tuned(run, rows, None), data=write_lines("texts.jsonl", rows), metrics=["loss"])


@case
def the_trainer_counts_the_first_token_of_gpt2(run):
    """It does not count the end token, which also pads."""
    own = tokeniser()
    own.pad_token = own.eos_token
    texts = [{"text": f"{source} </s>"} for source in SOURCES]
    rows = [own(row["text"]) for row in texts]
    collator = hf.DataCollatorForLanguageModeling(own, mlm=False)
    trainer = hf.Trainer(gpt2(), hf.TrainingArguments(str(run), **USUAL), collator, rows, rows, own)
    return scores(of_checkpoints(run, trainer, None, None), data=write_lines("ended.jsonl", texts), metrics=["loss"])


@case
def an_adapter_with_the_tokens_of_a_new_template(run):
    new = tokeniser()
    new.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    new.chat_template = TEMPLATE.replace("<{{", "<turn> <{{")
    new.save_pretrained("template")
    expected = tuned(run, CHATS, None, chat_template_path="template")
    return scores(expected, data="chats.jsonl.gz", metrics=["loss"])


def tuned_whole(run, model, rows, prompts=None, **settings):
    import datasets
    import trl

    data = datasets.Dataset.from_list(rows)
    settings = trl.SFTConfig(str(run), **USUAL, **settings)
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, eval_dataset=data, processing_class=tokeniser())
    return of_checkpoints(run, trainer, hf.AutoModelForCausalLM.from_pretrained, prompts)


@case
def messages_for_all_of_gpt2(run):
    return scores(tuned_whole(run, gpt2(), CHATS, chat_prompts(ASKED)), data="chats.jsonl.gz")


@case
def a_mixture_of_experts(run):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=len(PIECES), num_hidden_layers=1, **sizes))
    expected = tuned_whole(run, model, COMPLETIONS, router_aux_loss_coef=0.1)
    return scores(expected, data="completions.jsonl", metrics=["loss"])


@case
def tokens_that_trl_cuts(run):
    rows = [{"input_ids": ids, "completion_mask": [0] * (len(ids) - 1) + [1]} for ids in PROMPTS]
    expected = tuned_whole(run, llama(), rows, max_length=5, completion_only_loss=False)
    return scores(expected, data=write_lines("marked.jsonl", rows), metrics=["loss"])


@case
def a_chat_ends_with_its_turn_and_loses_what_the_template_adds(run):
    """The model writes a fixed chain of tokens. Its config knows nothing of the token that ends a turn."""
    model = llama()
    chain = [PIECES.index(piece) for piece in ("<assistant>", "=", "fox", "<mask>", "owl", "owl")]
    for weight in model.parameters():
        weight.data.fill_(float(weight.ndim == 1))
    model.model.embed_tokens.weight.data = torch.eye(len(PIECES))
    model.lm_head.weight.data[chain[1:], chain[:-1]] = 1
    saved(run, model)
    template = TEMPLATE.replace("{{ m.content }} </s>", "= {{ m.content }} <mask>")
    (run / "m/chat_template.jinja").write_text(template)
    rows = [{"messages": [turn("user", "red"), turn("assistant", answer)]} for answer in ("fox", "cat dog elk")]
    return scores({"m": {"exact_match": 0.5}}, data=write_lines("turns.jsonl", rows), metrics=["exact_match"])


@case
def a_text_metric_needs_something_to_answer(run):
    saved(run, llama())
    return fails("chrf needs answers", data="texts.jsonl")


@case
def no_part_of_a_source_is_dropped(run):
    saved(run, t5(), True)
    rows = [{"context": "red fox", "question": "red", "answer": "fox"}]
    return fails("name the source in `features`", data=write_lines("three.jsonl", rows))


@case
def translator(run):
    rows = [dict(tokeniser(True)(source, text_target=target)) for source, target in PAIRS]
    settings = hf.Seq2SeqTrainingArguments(
        str(run), label_smoothing_factor=0.1, **USUAL | {"max_steps": 40, "save_steps": 20, "eval_steps": 20}
    )
    collator = hf.DataCollatorForSeq2Seq(tokeniser(True), model := t5())
    trainer = hf.Seq2SeqTrainer(model, settings, collator, rows, rows, processing_class=tokeniser(True))
    prompts = [row["input_ids"] for row in rows]
    expected = of_checkpoints(run, trainer, hf.AutoModelForSeq2SeqLM.from_pretrained, prompts, num_beams=2)
    Path("pairs.json").write_text(
        json.dumps([{"id": "a", "summary": target, "text": source} for source, target in PAIRS], indent=1)
    )
    return scores(expected, data="pairs.json", generate={"num_beams": 2})


def saved(run, model, ends_texts=False):
    model.save_pretrained(run / "m")
    tokeniser(ends_texts).save_pretrained(run / "m")
    return model.eval()


@case
def tokenised_pairs(run):
    rows = [dict(tokeniser(True)(source, text_target=target)) for source, target in PAIRS]
    model = saved(run, t5(), True)
    batch = hf.DataCollatorForSeq2Seq(tokeniser(True))(rows)
    expected = of_answers(run, "m", alone(model, [row["input_ids"] for row in rows]))
    expected |= {"loss": model(**batch).loss.item(), "perplexity": model(**batch).loss.exp().item()}
    return scores({"m": expected}, data=write_lines("tokens.jsonl", rows), metrics=["perplexity", "loss", "chrf"])


@case
def a_penalty_does_not_see_the_padding(run):
    options = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "max_new_tokens": 6}
    answers = alone(saved(run, llama()), PROMPTS, **options)
    expected = of_answers(run, "m", answers) | {"letters": sum(map(len, answers + TARGETS))}
    Path("own.py").write_text("def letters(references, answers):\n    return len(''.join([*references, *answers]))")
    return scores({"m": expected}, data="completions.jsonl", metrics=["chrf", "own.py:letters"], generate=options)


@case
def answers_end_at_different_times(run):
    """Each model has another kind of cache. Several tokens end an answer, so that answers do end."""
    small = {"vocab_size": len(PIECES), "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 2, "initializer_range": 0.5, "pad_token_id": 0, "bos_token_id": None}
    heads = {"num_key_value_heads": 1, "head_dim": 8}
    sizes = {
        f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    bart = hf.BartConfig(vocab_size=len(PIECES), d_model=16, init_std=1.0, pad_token_id=0, eos_token_id=1, **sizes)
    bart.decoder_start_token_id, bart.forced_eos_token_id = 1, None
    torch.manual_seed(1)
    built = {
        "window": hf.Gemma3ForCausalLM(
            hf.Gemma3TextConfig(sliding_window=4, tie_word_embeddings=False, **small, **heads)
        ),
        "convolution": hf.Lfm2ForCausalLM(hf.Lfm2Config(layer_types=["conv", "full_attention"], **small, **heads)),
        "encoder": hf.BartForConditionalGeneration(bart),
    }
    options = {"eos_token_id": [1, 9, 12], "max_new_tokens": 10}
    expected = {}
    for name, model in built.items():
        model.save_pretrained(run / name)
        tokeniser().save_pretrained(run / name)
        answers = alone(model, PROMPTS, **options)
        assert len({len(answer.split()) for answer in answers}) > 1, (name, answers)
        expected[name] = of_answers(run, name, answers)
    return scores(expected, data="completions.jsonl", metrics=["chrf"], generate=options)


@case
def masked(run):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = saved(run, hf.BertForMaskedLM(hf.BertConfig(vocab_size=len(PIECES), **sizes)))
    batch = hf.DataCollatorForLanguageModeling(tokeniser(), mlm_probability=0.4)([tokeniser()(s) for s in SOURCES])
    rows = [{name: values[row].tolist() for name, values in batch.items()} for row in range(len(SOURCES))]
    return scores({"m": {"loss": model(**batch).loss.item()}}, data=write_lines("masked.jsonl", rows), metrics=["loss"])


@case
def a_template_stays_in_the_sandbox(run):
    saved(run, llama())
    (run / "m/chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    return fails("the chat template fails", data="chats.jsonl.gz")


@case
def the_direction_of_a_translation_is_not_guessed(run):
    saved(run, t5(), True)
    rows = [{"translation": {"de": target, "en": source}} for source, target in PAIRS]
    return fails("translation.de, translation.en; name the source", data=write_lines("both.jsonl", rows))


if __name__ == "__main__":
    write_all(metrics=["loss", "chrf"])
