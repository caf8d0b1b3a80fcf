"""Pretrained networks from Transformers and timm, with LoRA adapters from PEFT."""

from plfed.models.pretrained.timm_model import TimmModel
from plfed.models.pretrained.transformers_model import TransformersModel

__all__ = ["TimmModel", "TransformersModel"]
