"""Hugging Face Transformers' text and image models, by name, and the tokens that they read."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from plfed.client import Metrics
from plfed.data.info import DataInfo
from plfed.metrics import IGNORED_LABEL
from plfed.models.interop import is_within, logits_of, next_token_loss, score_tokens, token_metrics
from plfed.models.pretrained.base import PretrainedModel, check_available, explained
from plfed.models.vision import Pixels
from plfed.utils.checks import check_choice, check_count, import_extra
from plfed.utils.devices import upload

Task = Literal["auto", "classification", "regression", "causal_lm"]
NO_LIMIT = 10**9


def is_texts(value: Any) -> bool:
    """Whether ``value`` is a batch of strings."""
    return isinstance(value, tuple | list) and bool(value) and isinstance(value[0], str)


class Tokens:
    """A tokenizer that cuts texts at ``max_length`` and says so. It pads a classifier's on ``side``."""

    def __init__(self, tokenizer: Any, max_length: int, side: str = "right") -> None:
        self.tokenizer, self.max_length, self._side, self._warned = tokenizer, max_length, side, False

    def encode(self, texts: Sequence[str], others: Sequence[str] | None = None) -> dict[str, Tensor]:
        """The inputs of a classifier, for texts or pairs of them."""
        columns = [list(column) for column in (texts, others) if column is not None]
        encoded = self.tokenizer(*columns, verbose=False)
        if max(map(len, encoded["input_ids"])) > self.max_length:
            self._report_cut()
            encoded = self.tokenizer(*columns, truncation=True, max_length=self.max_length)
        if empty := [text for text, ids in zip(texts, encoded["input_ids"], strict=True) if not ids]:
            raise ValueError(f"The text {empty[0]!r} has no tokens, so there is nothing to classify. Leave it out.")
        inputs = {name: _padded(rows, 0, self._side) for name, rows in encoded.items()}
        return inputs | self._masked(encoded["input_ids"], self._side)

    def to_learn(self, prompts: Sequence[str], texts: Sequence[str]) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs and labels of a language model that writes each text after its prompt, which is not learnt.

        A response to a prompt ends in the end token. Where the two are too long, the prompt loses its start, but keeps
        half the room; then the text loses its end.
        """
        rows, labels, end = [], [], self.tokenizer.eos_token_id
        for prompt, before, ids in zip(prompts, self._prompts(prompts), self._ids(texts), strict=True):
            ids += [end] if prompt and end is not None else []
            before = self._last(before, max(self.max_length - len(ids), self.max_length // 2))
            if len(before) + len(ids) > self.max_length:
                self._report_cut()
                ids = ids[: self.max_length - len(before)]
            rows.append(before + ids or [self.tokenizer.pad_token_id])
            labels.append([IGNORED_LABEL] * len(before) + ids or [IGNORED_LABEL])
        return self._masked(rows), _padded(labels, IGNORED_LABEL)

    def to_continue(self, prompts: Sequence[str], room: int) -> dict[str, Tensor]:
        """Prompts of at most ``room`` tokens, padded on the left so that the next token follows each."""
        if not all(rows := [self._last(ids, room) for ids in self._prompts(prompts)]):
            raise ValueError("A prompt is empty. Give each some text to continue.")
        return self._masked(rows, "left")

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def _prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self._start + ids for ids in self._ids(prompts)]

    @cached_property
    def _start(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it puts one."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def _last(self, ids: list[int], count: int) -> list[int]:
        if len(ids) <= count:
            return ids
        self._report_cut()
        return self._start + ids[len(ids) - count + len(self._start) :]

    def _masked(self, rows: list[list[int]], side: str = "right") -> dict[str, Tensor]:
        """The mask follows the lengths, not the ids, as the end token may double as padding."""
        mask = _padded([[1] * len(row) for row in rows], 0, side)
        return {"input_ids": _padded(rows, self.tokenizer.pad_token_id, side), "attention_mask": mask}

    def _report_cut(self) -> None:
        if not self._warned:
            self._warned = True
            message = f"Texts of more than {self.max_length} tokens are cut. The model's `max_length` sets this."
            warnings.warn(message, stacklevel=1)


def _padded(rows: list[list[int]], value: int, side: str = "right") -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)


class TransformersModel(PretrainedModel):
    """A Transformers model that classifies texts or images, predicts numbers from them, or writes text.

    It takes strings and tokenizes them itself, or else a dict of ``input_ids`` and their like.

    Args:
        name: The model's name on the Hugging Face Hub, or a folder that ``save_pretrained`` wrote.
        task: With ``auto`` the data decides: by its classes, by its numbers, or by having no labels, which makes a
            causal language model.
        max_length: The most tokens of a text that are read. The default is the model's own limit.
        max_new_tokens: The most tokens that a language model writes when it predicts.
        revision: The Hub's branch, tag or commit.
        trust_remote_code: Whether to run the Python code that comes with the model.
    """

    extra = "transformers"
    _default_length = NO_LIMIT

    def __init__(
        self,
        name: str | Path,
        task: Task = "auto",
        max_length: int | None = None,
        max_new_tokens: int = 32,
        revision: str | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self.task = check_choice("task", task, get_args(Task))
        self.max_length = None if max_length is None else check_count("max_length", max_length, 4)
        self.max_new_tokens = check_count("max_new_tokens", max_new_tokens)
        self.revision = revision
        self._origin = {"revision": revision, "trust_remote_code": trust_remote_code}
        import_extra("transformers", self.extra)
        check_available(self.name, revision)
        self._config = self._fetch("AutoConfig")
        self.reads_text = type(self._config) not in self._library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        self.pixels = None
        if not self.reads_text:
            preprocess = partial(_pixel_values, self._fetch("AutoImageProcessor")) if self.preprocess else None
            self.pixels = Pixels(preprocess, getattr(self._config, "num_channels", 3))
        if task != "causal_lm":
            self._build_without_data()

    @property
    def _library(self) -> Any:
        return import_extra("transformers", self.extra)

    def _fetch(self, kind: str, **options: Any) -> Any:
        logging = self._library.logging
        with explained(self.name), ExitStack() as exits:
            exits.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()  # Hides the report of the tensors that are new, which `_load` checks itself.
            return getattr(self._library, kind).from_pretrained(self.name, **self._origin, **options)

    @cached_property
    def tokenizer(self) -> Any:
        """The model's own tokenizer. One that has no token for padding uses its end token."""
        tokenizer = self._fetch("AutoTokenizer")
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise ValueError(f"{self.name} has no tokenizer. Save it beside the model, with its `save_pretrained`.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @cached_property
    def _limit(self) -> int:
        limits = self.tokenizer.model_max_length, getattr(self._config, "max_position_embeddings", None) or 0
        return min([NO_LIMIT, *(limit for limit in limits if limit > 0)])

    @cached_property
    def _tokens(self) -> Tokens:
        if (self.max_length or 0) > self._limit:
            raise ValueError(
                f"`max_length` is {self.max_length}. Give at most {self._limit}, which {self.name} can read."
            )
        # RoBERTa and its like count two positions that no token can take, as in 514.
        length = self.max_length or min(self._limit - self._limit % 4, self._default_length)
        by_last = getattr(self._config, "summary_type", None) == "last"  # Elsewhere, left padding shifts positions.
        return Tokens(self.tokenizer, length, "left" if by_last else "right")

    @property
    def writes_text(self) -> bool:
        """Whether this is a causal language model."""
        return self._outputs == 0

    def build(self, info: DataInfo) -> None:
        vars(self).pop("_tokens", None)
        if self.pixels is not None:
            self.pixels.expect(info, self.name)
        elif info.vocab_size is not None or len(info.input_shape) > 1:
            raise ValueError(f"{self.name} reads text, and the data has none. Give it a source such as HuggingFace.")
        elif not info.input_shape:
            _ = self._tokens  # A missing tokenizer is reported before the weights are loaded.
        unlabelled = not (info.num_classes or info.num_targets)
        if self.task == "causal_lm" or (unlabelled and self.task == "auto"):
            self._resize(0)
            self.configure_metrics()
            return
        if not unlabelled:
            super().build(info)
        found = "causal_lm" if unlabelled else "regression" if self.regression else "classification"
        if self.task not in ("auto", found):
            raise ValueError(f"`task` is {self.task}, and the data is for {found}. Set the data's `task` or labels.")

    def _load(self, outputs: int) -> tuple[nn.Module, list[str]]:
        kind = "AutoModelForSequenceClassification" if self.reads_text else "AutoModelForImageClassification"
        if not outputs:
            kind = "AutoModelForCausalLM"
            self._check_causal()
        resized = {"num_labels": outputs} if outputs else {}
        network, report = self._fetch(
            kind, dtype=self._base_dtype, ignore_mismatched_sizes=True, output_loading_info=True, **resized
        )
        added = [(name, own) for name, own in network.named_children() if outputs and own is not network.base_model]
        head = [name for name, layer in added if list(layer.parameters())]
        fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        head += {key.partition(".pooler.")[0] + ".pooler" for key in fresh if ".pooler." in key}
        if lacking := sorted(key for key in fresh if not is_within(key, head)):
            raise ValueError(
                f"{self.name} lacks {len(lacking)} tensors of {type(network).__name__}, such as {lacking[0]}, which "
                "would be random. Choose a model that suits the task."
            )
        if not outputs:  # The checkpoint's penalties, beams and the like would change which tokens are predicted.
            end = network.generation_config.eos_token_id
            network.generation_config = self._library.GenerationConfig(eos_token_id=end)
        if hasattr(network.config, "use_cache"):
            network.config.use_cache = False
        if self.reads_text and "tokenizer" in vars(self):  # A decoder classifies by the last token that is not padding.
            network.config.pad_token_id = self.tokenizer.pad_token_id
        if self.activation_checkpointing:
            network.activation_checkpointing_enable({"use_reentrant": False})
            if self.reads_text:
                network.disable_input_require_grads()  # Only the reentrant form needs them.
        return network, head

    def _check_causal(self) -> None:
        config = self._config
        masked = type(config) in self._library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if masked or not self.reads_text or getattr(config, "is_encoder_decoder", False):
            raise ValueError(
                f"The task is to write text, and {self.name} is no causal language model. Choose one, such as "
                "distilbert/distilgpt2; or give the data class indices or numbers as labels."
            )

    def parts(self) -> dict[str, list[nn.Module]]:
        """What is ``personal`` is the head, and the rest of the network is the body."""
        return self._nested_parts()

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Take a batch apart, and tokenize its strings."""
        inputs, target = ([""] * len(batch), batch) if is_texts(batch) else super().split_batch(batch)
        if self.writes_text and is_texts(inputs):
            prompts, texts = (inputs, target) if is_texts(target) else ([""] * len(inputs), inputs)
            inputs, target = self._tokens.to_learn(prompts, texts)
            return self._on_device(inputs), upload(target, self.device)
        return inputs if self._outputs is None else self._encoded(inputs), target

    def _encoded(self, inputs: Any) -> Any:
        columns = [inputs] if is_texts(inputs) else inputs
        if not isinstance(columns, tuple | list) or not all(map(is_texts, columns)):
            return inputs
        self.network.config.pad_token_id = self.tokenizer.pad_token_id  # type: ignore[union-attr]
        return self._on_device(self._tokens.encode(*columns))

    def _on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: upload(tensor, self.device) for name, tensor in inputs.items()}

    def forward(self, inputs: Any) -> Tensor:
        """The logits for images, for a list of texts, for two lists that form pairs, or for tokenized texts."""
        if self.pixels is not None and isinstance(inputs, Tensor):
            inputs = {"pixel_values": self.pixels(inputs).to(next(self.network.parameters()).dtype)}
        elif isinstance(inputs := self._encoded(inputs), Tensor):
            if inputs.is_floating_point():
                raise ValueError(f"{self.name} reads text, and the inputs are numbers. Give it strings or token ids.")
            padding: Any = None if self.writes_text else self.network.config.pad_token_id  # type: ignore[union-attr]
            mask = torch.ones_like(inputs) if padding is None else inputs.ne(padding).long()
            inputs = {"input_ids": inputs, "attention_mask": mask}
        return logits_of(self.network(**inputs))

    def loss(self, output: Any, target: Any) -> Tensor:
        return next_token_loss(output, target) if self.writes_text else super().loss(output, target)

    def configure_metrics(self) -> Metrics:
        if self.writes_text and (self.metric_names or self.class_weights):
            raise ValueError("A language model is scored by its perplexity. Leave `metrics` and `class_weights` out.")
        return token_metrics() if self.writes_text else super().configure_metrics()

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return score_tokens(self, batch) if self.writes_text else super().validation_step(batch, batch_idx)

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return score_tokens(self, batch) if self.writes_text else super().test_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """Logits or, from a language model, the likeliest next tokens after each prompt, for :meth:`decode`."""
        texts = batch if is_texts(batch) else batch[0] if isinstance(batch, tuple | list) else None
        if self.writes_text and is_texts(texts):
            return self._continued(texts)
        return self(batch) if is_texts(batch) else super().predict_step(batch, batch_idx)

    def _continued(self, prompts: Any) -> Tensor:
        length = self.max_new_tokens
        if (room := min(self._tokens.max_length, self._limit - length)) < 1:
            raise ValueError(f"`max_new_tokens` is {length}. Give fewer than {self._limit}.")
        inputs, padding = self._on_device(self._tokens.to_continue(prompts, room)), self.tokenizer.pad_token_id
        options = {"max_new_tokens": length, "do_sample": False, "pad_token_id": padding, "use_cache": True}
        new = self.network.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]  # type: ignore[operator]
        return F.pad(new, (0, length - new.shape[1]), value=padding)

    def decode(self, ids: Tensor) -> Sequence[str]:
        """The texts that a language model predicted."""
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.task == "causal_lm":
            self._resize(0)
        return super().load_state_dict(state_dict, *args, **kwargs)


def _pixel_values(processor: Any, pixels: Tensor) -> Tensor:
    encoded = processor(pixels, input_data_format="channels_first", return_tensors="pt")
    return upload(encoded["pixel_values"], pixels.device)
