"""Pretrained networks from Transformers and timm, with LoRA adapters from PEFT."""
