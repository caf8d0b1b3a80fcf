"""Hugging Face Transformers' text and image models, by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.client import Metrics
from plfed.data.info import DataInfo
from plfed.models.interop.language import next_token_loss, score_tokens, token_metrics
from plfed.models.interop.lora import is_within
from plfed.models.interop.own import logits_of
from plfed.models.pretrained.base import PretrainedModel
from plfed.models.pretrained.loading import check_available, explained
from plfed.models.pretrained.pixels import Pixels
from plfed.models.pretrained.tokens import Tokens, is_texts
from plfed.utils.checks import check_choice, check_count, import_extra
from plfed.utils.devices import upload

Task = Literal["auto", "classification", "regression", "causal_lm"]
NO_LIMIT = 10**9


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
        with explained(self.name), _quietly(self._library.logging):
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
        head = task_head(network) if outputs else []
        fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        head += {key.partition(".pooler.")[0] + ".pooler" for key in fresh if ".pooler." in key}
        if lacking := sorted(key for key in fresh if not is_within(key, head)):
            raise ValueError(
                f"{self.name} lacks {len(lacking)} tensors of {type(network).__name__}, such as {lacking[0]}, which "
                "would be random. Choose a model that suits the task."
            )
        if not outputs:  # The checkpoint's penalties, beams and the like would change which tokens are predicted.
            network.generation_config = self._library.GenerationConfig(
                eos_token_id=network.generation_config.eos_token_id
            )
        if hasattr(network.config, "use_cache"):
            network.config.use_cache = False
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

    def _register(self, network: nn.Module) -> None:
        self.network = network
        if self.reads_text and "tokenizer" in vars(self):
            self._tell_padding()

    def _tell_padding(self) -> None:
        """A decoder classifies by the last token that is not padding."""
        self.network.config.pad_token_id = self.tokenizer.pad_token_id  # type: ignore[union-attr]

    def parts(self) -> dict[str, list[nn.Module]]:
        """What is ``personal`` is the head, and the rest of the network is the body."""
        return self._nested_parts()

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Take a batch apart, and tokenize its strings."""
        inputs, target = ([""] * len(batch), batch) if is_texts(batch) else super().split_batch(batch)
        if self.writes_text and is_texts(inputs):
            inputs, target = self._tokens.to_learn(
                *((inputs, target) if is_texts(target) else ([""] * len(inputs), inputs))
            )
            return self._on_device(inputs), upload(target, self.device)
        return inputs if self._outputs is None else self._encoded(inputs), target

    def _encoded(self, inputs: Any) -> Any:
        columns = [inputs] if is_texts(inputs) else inputs
        if not isinstance(columns, tuple | list) or not all(map(is_texts, columns)):
            return inputs
        self._tell_padding()
        return self._on_device(self._tokens.encode(*columns))

    def _on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: upload(tensor, self.device) for name, tensor in inputs.items()}

    def forward(self, inputs: Any) -> Tensor:
        """The logits for images, for a list of texts, for two lists that form pairs, or for tokenized texts."""
        if self.pixels is not None and isinstance(inputs, Tensor):
            inputs = {"pixel_values": self.pixels(inputs).to(next(self.network.parameters()).dtype)}
        elif isinstance(inputs := self._encoded(inputs), Tensor):
            inputs = {"input_ids": inputs, "attention_mask": self._unpadded(inputs)}
        return logits_of(self.network(**inputs))

    def _unpadded(self, ids: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise ValueError(f"{self.name} reads text, and the inputs are numbers. Give it strings or token ids.")
        padding: Any = None if self.writes_text else self.network.config.pad_token_id  # type: ignore[union-attr]
        return torch.ones_like(ids) if padding is None else ids.ne(padding).long()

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
        if (room := min(self._tokens.max_length, self._limit - self.max_new_tokens)) < 1:
            raise ValueError(f"`max_new_tokens` is {self.max_new_tokens}. Give fewer than {self._limit}.")
        inputs, padding = self._on_device(self._tokens.to_continue(prompts, room)), self.tokenizer.pad_token_id
        options = {
            "max_new_tokens": self.max_new_tokens,
            "do_sample": False,
            "pad_token_id": padding,
            "use_cache": True,
        }
        new = self.network.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]  # type: ignore[operator]
        return F.pad(new, (0, self.max_new_tokens - new.shape[1]), value=padding)

    def decode(self, ids: Tensor) -> Sequence[str]:
        """The texts that a language model predicted."""
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.task == "causal_lm":
            self._resize(0)
        return super().load_state_dict(state_dict, *args, **kwargs)


def task_head(network: Any) -> list[str]:
    """The layers with weights that a Transformers classifier adds to its backbone."""
    children = network.named_children()
    return [name for name, child in children if child is not network.base_model and list(child.parameters())]


def _pixel_values(processor: Any, pixels: Tensor) -> Tensor:
    encoded = processor(pixels, input_data_format="channels_first", return_tensors="pt")
    return upload(encoded["pixel_values"], pixels.device)


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """Hide the library's report of the tensors that are new, as the model checks them itself."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
