"""What FedSA-LoRA on DistilBERT costs: its peak memory with some clients, or a round beside a hand-written PEFT loop.

python -m tests.benchmarks.pretrained memory CLIENTS
python -m tests.benchmarks.pretrained time
"""

import random
import resource
import statistics
import sys
import tempfile
import time

import peft
import torch
import transformers

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedPer
from plfed.callbacks import Callback
from plfed.models import TransformersModel

NAME, BATCH = "distilbert/distilbert-base-uncased", 8
WORDS = ["the", "film", "is", "a", "very", "good", "bad", "plot", "and", "dull", "story"]


def sentences(clients, count, words):
    rng = random.Random(0)
    return {
        str(client): [(" ".join(rng.choices(WORDS, k=words)), row % 2) for row in range(count)]
        for client in range(clients)
    }


def fit(data, rounds, **options):
    with tempfile.TemporaryDirectory() as folder:
        trainer = FederatedTrainer(rounds, accelerator="cpu", run_dir=folder, enable_progress_bar=False, **options)
        model = TransformersModel(NAME, lora_rank=8, personal="lora_b")
        trainer.fit(model, FederatedDataModule.from_clients(data, batch_size=BATCH), FedPer())
    return trainer


class PeftLoop(Callback):
    """Runs and times a round of its own after each of plfed's, so that both meet the same machine."""

    def __init__(self, data):
        self.data, self.seconds = data, []
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_lin", "v_lin"], task_type="SEQ_CLS")
        base = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        self.model = peft.get_peft_model(base, config).train()
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.shared, private = self.copy(shared=True), self.copy(shared=False)
        self.private = dict.fromkeys(data, private)

    def copy(self, shared):
        return {name: p.detach().clone() for name, p in self.trained.items() if ("lora_A" in name) == shared}

    @torch.enable_grad()
    def on_round_end(self, trainer, metrics):
        start, uploads = time.perf_counter(), []
        for client, rows in self.data.items():
            for name, value in (self.shared | self.private[client]).items():
                self.trained[name].data.copy_(value)
            optimizer = torch.optim.AdamW(self.trained.values(), 1e-3, weight_decay=0)
            for first in range(0, len(rows), BATCH):
                texts, labels = zip(*rows[first : first + BATCH], strict=True)
                batch = self.tokenizer(list(texts), padding=True, return_tensors="pt")
                optimizer.zero_grad()
                self.model(**batch, labels=torch.tensor(labels)).loss.backward()
                optimizer.step()
            self.private[client] = self.copy(shared=False)
            uploads.append(self.copy(shared=True))
        self.shared = {name: sum(upload[name] for upload in uploads) / len(uploads) for name in self.shared}
        self.seconds.append(time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1] == "memory":
        fit(sentences(int(sys.argv[2]), 2, 4), 1)
        print(f"{sys.argv[2]} clients: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB at the peak")
    else:
        loop = PeftLoop(data := sentences(4, 2 * BATCH, 14))
        own = [row["seconds"] for row in fit(data, 5, callbacks=loop, enable_checkpointing=False).history]
        ours, theirs = statistics.median(own), statistics.median(loop.seconds)
        print(f"A round: plfed {ours:.2f} s, the PEFT loop {theirs:.2f} s, a ratio of {ours / theirs:.2f}")
