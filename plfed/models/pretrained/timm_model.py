"""timm's image networks, by name."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plfed.data.info import DataInfo
from plfed.models.pretrained.base import PretrainedModel, check_available, explained
from plfed.models.vision import Cast, Pixels, Preprocess, run_blank
from plfed.utils.checks import check_count, import_extra


class TimmModel(PretrainedModel):
    """One of timm's pretrained image networks, with its own resizing and normalisation.

    Args:
        name: timm's name for it, such as ``resnet18.a1_in1k``; its name on the Hugging Face Hub; or its folder.
        image_size: The side that images are brought to. The default is the one that the network was trained on.
    """

    extra = "timm"

    def __init__(self, name: str | Path, image_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        self.image_size = None if image_size is None else check_count("image_size", image_size)
        self._source = _source(import_extra("timm", self.extra), self.name)
        self._build_without_data()

    def build(self, info: DataInfo) -> None:
        if len(info.input_shape) != 3:
            Pixels(None).expect(info, self.name)
        super().build(info)
        self.body[0].expect(info, self.name)  # type: ignore[index]

    def _load(self, outputs: int) -> tuple[nn.Module, list[str]]:
        timm = import_extra("timm", self.extra)
        check_count("num_targets", outputs)
        with explained(self.name):
            network = timm.create_model(self._source, pretrained=True, num_classes=outputs)
        if self._base_dtype != "auto":
            network.to(getattr(torch, self._base_dtype))
        if self.activation_checkpointing:
            network.set_grad_checkpointing()
        found = network.get_classifier()
        layers = found if isinstance(found, tuple | list) else [found]
        return network, [name for name, layer in network.named_modules() if any(layer is own for own in layers)]

    def _register(self, network: nn.Module) -> None:
        from torchvision.transforms import Resize, v2

        timm, inner = import_extra("timm", self.extra), getattr(network, "get_base_model", lambda: network)()
        settings = timm.data.resolve_data_config({"img_size": self.image_size}, model=inner)
        resize = timm.data.create_transform(**settings, normalize=False)
        # torchvision's 8-bit kernel rounds as Pillow does.
        resize.transforms = [v2.Resize(s.size, s.interpolation) if type(s) is Resize else s for s in resize.transforms]
        preprocess = Preprocess(resize, settings["mean"], settings["std"]) if self.preprocess else None
        entry = [Pixels(preprocess, settings["input_size"][0]), Cast(network)]
        self._set_parts(network, entry, self._ends_in_head(network, entry, settings["input_size"]))

    def _ends_in_head(self, network: nn.Module, entry: list[nn.Module], shape: tuple[int, ...]) -> bool:
        """Whether the head is one linear layer, whose output is the network's own."""
        whole, head, seen = nn.Sequential(*entry, network), network.get_submodule(self.head_names[0]), []
        with head.register_forward_hook(lambda layer, inputs, output: seen.append(output)):
            blank = torch.zeros(shape, device=self.device)
            output = run_blank(whole.train(self.training), blank, self.name, "Leave `image_size` out")
        return len(self.head_names) == 1 and self._lora is None and isinstance(head, nn.Linear) and seen[0] is output


def _source(timm: Any, name: str) -> str:
    """What timm calls the model."""
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if ":" in name or "/" in name:
        if not name.startswith("local-dir:"):
            repository, _, revision = name.rpartition(":")[2].partition("@")
            check_available(repository, revision or None)
        return name if ":" in name else f"hf-hub:{name}"
    known = timm.list_pretrained()
    if name not in known and name not in timm.list_models(pretrained=True, include_tags=False):
        close = get_close_matches(name, known, n=5)
        hint = f"Try one of: {', '.join(close)}" if close else "`timm.list_pretrained()` lists those that it has"
        raise ValueError(f"timm has no pretrained model called {name!r}. {hint}.")
    if (repository := timm.models.get_pretrained_cfg(name).hf_hub_id) and "@" not in repository:
        check_available(repository)
    return name
