"""Tiny random models, saved as published ones are, and made-up data for them."""

import random

import peft
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from plfed import FederatedTrainer
from plfed.data import FederatedDataModule
from plfed.models import TransformersModel

GOOD, BAD, FILLERS = ["good", "great", "fine"], ["bad", "awful", "dull"], ["the", "a", "film", "plot", "is", "very"]
WORDS = [*GOOD, *BAD, *FILLERS]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def save_tokenizer(folder, kind):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"] if kind == "bert" else ["<end>", "[UNK]", "<s>", "<spare>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(specials + WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"eos_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    if kind == "bert":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
        )
        options = {"pad_token": "[PAD]", "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    elif kind == "llama":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
        options["bos_token"] = "<s>"
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]", **options).save_pretrained(folder)


def save_model(folder, kind, dropout=0.0, dtype=torch.float32, seed=0):
    """Save a ``bert``, ``gpt2``, ``llama`` or ``vit`` without a task head, and return the folder's name."""
    torch.manual_seed(seed)
    text = {"vocab_size": 16, "max_position_embeddings": 24, "initializer_range": 0.2}
    ends = {"bos_token_id": 2, "eos_token_id": 0}
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0}
    if kind == "bert":
        model = hf.BertModel(hf.BertConfig(**SIZES, **text, **drops))
    elif kind == "gpt2":
        drops = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": 0.0}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, **text, **ends, **drops))
    elif kind == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **text, **ends, num_key_value_heads=1))
    else:
        model = hf.ViTModel(hf.ViTConfig(**SIZES, **drops, image_size=16, patch_size=8, initializer_range=0.2))
        processor = hf.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.3, 0.4, 0.5])
        processor.save_pretrained(folder)
    model.to(dtype).save_pretrained(folder)
    if kind != "vit":
        save_tokenizer(folder, kind)
    return str(folder)


def reviews(count, seed):
    """Texts of 2 to 7 words, each with whether it has a good word or a bad one."""
    rng, rows = random.Random(seed), []
    for row in range(count):
        words = [rng.choice(GOOD if row % 2 else BAD), *rng.choices(FILLERS, k=rng.randint(1, 6))]
        rows.append((" ".join(rng.sample(words, len(words))), row % 2))
    return rows


def clients(sizes=(8, 12), labelled=True, batch_size=4, **options):
    def dataset(count, seed):
        return [row if labelled else row[0] for row in reviews(count, seed)]

    train = {"abcdef"[i]: dataset(size, i) for i, size in enumerate(sizes)}
    test = {client: dataset(5, 10 + i) for i, client in enumerate(train)}
    return FederatedDataModule.from_clients(train, test=test, batch_size=batch_size, **options)


def trainer(rounds=2, **options):
    defaults = {"accelerator": "cpu", "enable_progress_bar": False, "enable_checkpointing": "run_dir" in options}
    return FederatedTrainer(rounds, **defaults | options)


def fit(model, data, algorithm, rounds=2, **options):
    fitted = trainer(rounds, **options)
    fitted.fit(model, data, algorithm)
    return fitted


def lora(name, **options):
    return TransformersModel(name, **{"lora_rank": 2, "lr": 0.01} | options)


def own_peft(name, kind=hf.AutoModelForSequenceClassification, task="SEQ_CLS", **options):
    return peft.get_peft_model(kind.from_pretrained(name, **options), peft.LoraConfig(r=2, task_type=task))


def tokenized(name, labelled=True):
    tokenizer, raw = hf.AutoTokenizer.from_pretrained(name), clients().load_clients()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        batch = dict(tokenizer(list(texts), padding=True, return_tensors="pt"))
        learnt = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch | {"labels": torch.tensor(labels) if labelled else learnt}

    return FederatedDataModule.from_clients(raw.train, test=raw.test, batch_size=4, collate_fn=collate)
