from collections import Counter

import numpy as np
import torch
from torchvision.transforms import functional as vision

from plfed.data.transforms import CropAndFlip, Normalize


def test_normalize_agrees_with_torchvision():
    images = torch.randint(256, (4, 3, 5, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    torch.testing.assert_close(Normalize(mean, std)(images), vision.normalize(images / 255, mean, std))


def test_each_sample_gets_its_own_crop_and_flip_with_equal_chances():
    image = np.arange(1, 1 + 2 * 9 * 11, dtype=np.uint8).reshape(2, 9, 11)
    padded = np.pad(image, ((0, 0), (4, 4), (4, 4)))
    crops = [padded[:, top : top + 9, left : left + 11] for top in range(9) for left in range(9)]
    possible = {crop.tobytes() for crop in crops} | {crop[:, :, ::-1].tobytes() for crop in crops}
    batch = torch.from_numpy(image).expand(162 * 100, -1, -1, -1)
    seen = Counter(sample.tobytes() for sample in CropAndFlip()(batch, torch.Generator().manual_seed(0)).numpy())
    assert set(seen) == possible
    assert 55 < min(seen.values()) <= max(seen.values()) < 145  # 100 ± 4.5 standard deviations


def test_augmentation_draws_from_its_generator_alone():
    batch = torch.arange(10 * 25, dtype=torch.uint8).view(10, 1, 5, 5)
    before = torch.get_rng_state()
    first, second = (CropAndFlip()(batch, torch.Generator().manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(CropAndFlip(padding=0, flip=False)(batch, torch.Generator()), batch)


def test_clients_that_are_augmented_in_one_call_get_what_each_would_alone():
    images, augment = torch.arange(6 * 16, dtype=torch.uint8).view(6, 1, 4, 4), CropAndFlip(2)
    first, second = ([torch.Generator().manual_seed(seed) for seed in range(3)] for _ in range(2))
    assert augment(images, *first).equal(torch.cat(list(map(augment, images.chunk(3), second))))
