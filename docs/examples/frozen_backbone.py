"""Personalize a pretrained ResNet-18 whose backbone stays frozen.

    python docs/examples/frozen_backbone.py photos/

``photos/`` holds ``<client>/<class>/<image>``. The clients train the last layer together and then each fine-tunes it.
The backbone is held once and never sent.
"""

import argparse

from plfed import FederatedTrainer
from plfed.algorithms import FedAvgFT
from plfed.data import ImageFolder
from plfed.models import TorchvisionModel


def personalize(photos: str, weights: str = "DEFAULT", rounds: int = 10) -> FederatedTrainer:
    data = ImageFolder(photos, batch_size=16)  # Normalised as ImageNet is, which the pretrained weights expect.
    model = TorchvisionModel("resnet18", weights=weights, freeze_body=True, lr=0.01)
    trainer = FederatedTrainer(max_rounds=rounds)
    trainer.fit(model, data, FedAvgFT(finetune_epochs=5))
    trainer.test(model, data)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("--weights", default="DEFAULT", help="a file of weights, in place of torchvision's download")
    parser.add_argument("--rounds", type=int, default=10)
    personalize(**vars(parser.parse_args()))
