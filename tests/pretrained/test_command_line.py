"""From files of raw text to adapters and predictions, by the command line."""

import csv
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.cli.helpers import rows, run
from tests.pretrained.tiny import reviews

QUIET = "--trainer.accelerator cpu --trainer.enable_progress_bar false --trainer.run_dir run"
REVIEWS = "--data HuggingFace --data.path reviews.tsv --data.client_column site --data.input_column sentence"
SHIPPED = sorted(path.name for path in (Path(__file__).parents[2] / "configs/lora").iterdir())
TEXTS = ["a good film", "the plot is very dull"]


@pytest.fixture(autouse=True)
def files():
    with open("reviews.tsv", "w", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(["site", "sentence", "reply", "label"])
        for row, (text, label) in enumerate(reviews(60, 0)):
            writer.writerow([f"site{row % 3}", text, ["awful", "great"][label], ["no", "yes"][label]])
    Path("new.txt").write_text("\n".join(TEXTS))


def chances(name, folder, *columns):
    base = hf.AutoModelForSequenceClassification.from_pretrained(name)
    inputs = hf.AutoTokenizer.from_pretrained(name)(*columns, padding=True, return_tensors="pt")
    return peft.PeftModel.from_pretrained(base, folder)(**inputs).logits.softmax(1)[:, 1].tolist()


def test_train_export_predict_and_adapt(saved):
    name = saved("bert")
    model = f"--model TransformersModel --model.name {name} --model.lora_rank 4 --model.personal lora_b --model.lr 0.02"
    cli = run(f"fit {model} --algorithm FedPer {REVIEWS} --data.new_clients [site2] --trainer.max_rounds 30 {QUIET}")
    assert cli.trainer.history[-1]["train/loss"] < cli.trainer.history[0]["train/loss"] / 2

    run("export --config run --format peft --output adapters")
    run("export --config run --output models")
    assert json.loads(Path("adapters/adapters.json").read_text())["class_names"] == ["no", "yes"]
    for source, output in (("--config run", "first.csv"), ("--export models", "second.csv")):
        run(f"predict {source} --client site1 --input new.txt --output {output}")
        found = [float(row["p_yes"]) for row in rows(output)]
        assert found == pytest.approx(chances(name, "adapters/site1", TEXTS), abs=1e-5)

    run("adapt --config run --output new --input new.txt")
    found = [float(row["p_yes"]) for row in rows("new/predictions.csv")]
    assert found == pytest.approx(chances(name, "new/adapters/site2", TEXTS), abs=1e-5)


def test_pairs_of_texts(saved):
    name = saved("bert")
    data = f"{REVIEWS} --data.pair_column reply"
    run(f"fit --config lora/fedit.yaml --model.name {name} {data} --trainer.max_rounds 2 {QUIET}")
    Path("new.csv").write_text("reply,sentence,site\ngreat,a good film,site0\nawful,the plot is very dull,site0\n")
    run("predict --config run --input new.csv --output out.csv")
    run("export --config run --format peft --output adapters")
    expected = chances(name, "adapters/site0", TEXTS, ["great", "awful"])
    assert [float(row["p_yes"]) for row in rows("out.csv")] == pytest.approx(expected, abs=1e-5)


def test_a_language_model_learns_responses_and_writes_them(saved):
    name = saved("gpt2")
    model = f"--model TransformersModel --model.name {name} --model.lr 0.01"
    data = f"{REVIEWS} --data.label_column null --data.pair_column reply --data.batch_size 8"
    run(f"fit {model} --model.max_new_tokens 3 --algorithm FedAvg {data} --trainer.max_rounds 15 {QUIET}")
    run("export --config run --output models")
    run("predict --export models --client site0 --input new.txt --output out.csv")
    with pytest.raises(ValueError, match="continuing prompts"):
        run("predict --config run")
    own, tokenizer = hf.AutoModelForCausalLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    own.load_state_dict(load_file("models/site0.safetensors"))
    for text, row in zip(TEXTS, rows("out.csv"), strict=True):
        written = own.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=3)[0, len(text.split()) :]
        assert tokenizer.decode(written).split() == [row["prediction"], "<end>"]
        assert row["prediction"] in ("great", "awful")


def test_shakespeares_speakers_write_their_own_lines(saved):
    speeches = {"A": " ".join(["the film is good"] * 40), "B": " ".join(["a very dull plot"] * 40)}
    Path("plays.txt").write_text("".join(f"{name}:\n{speech}\n\n" for name, speech in speeches.items()))
    options = f"--model.name {saved('gpt2')} --model.lr 0.03 --data Shakespeare --data.root plays.txt --data.window 40"
    base = run(f"fit --config lora/fedsa_lora.yaml {options} --trainer.max_rounds 0 {QUIET}0")
    tuned = run(f"fit --config lora/fedsa_lora.yaml {options} --trainer.max_rounds 15 {QUIET}")
    assert tuned.scores["test/personal/perplexity"] < base.scores["test/personal/perplexity"] / 2
    clients = tuned.datamodule.clients
    for name, speech in speeches.items():
        assert " ".join(text for split in (clients.train, clients.test) for _, text in split[name]) == speech


@pytest.mark.parametrize("config", SHIPPED)
def test_a_shipped_config(saved, config):
    """Rank 8 on four projections of 16 × 16 is 512 values a factor, and the head has 34."""
    sent = {"fedsa_lora.yaml": 512, "ffa_lora.yaml": 546}.get(config, 1058)
    cli = run(f"fit --config lora/{config} --model.name {saved('bert')} {REVIEWS} --trainer.max_rounds 1 {QUIET}")
    assert cli.trainer.history[0]["bytes_up"] == 3 * 4 * sent
    assert torch.tensor(cli.scores["test/personal/loss"]).isfinite()
