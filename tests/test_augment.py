import numpy as np
import torch
import torchvision.transforms.functional as TF

from vmfl.data.augment import Augment
from vmfl.data.feed import Feed
from vmfl.utils import keys

IMAGES = torch.randint(1, 256, (40, 12, 16, 3), generator=torch.Generator().manual_seed(0)).float()
KEYS = keys.bits(1, torch.arange(40))
DRAWS = keys.uniform(KEYS, torch.arange(9)[:, None]) * 2 - 1


def test_flips_half_of_the_images():
    found = Augment(flip=True)(IMAGES.clone(), KEYS)
    assert torch.equal(found, torch.where((DRAWS[0] < 0)[:, None, None, None], IMAGES.flip(2), IMAGES))
    assert 10 < (DRAWS[0] < 0).sum() < 30


def test_shifts_by_whole_pixels_and_fills_with_black():
    for image, found in zip(IMAGES, Augment(shift=2)(IMAGES.clone(), KEYS), strict=True):
        padded = torch.nn.functional.pad(image, (0, 0, 2, 2, 2, 2))
        assert any(torch.equal(found, padded[i : i + 12, j : j + 16]) for i in range(5) for j in range(5))


def test_rotation_and_scale_match_torchvision():
    found = Augment(rotate=30, scale=0.2)(IMAGES.clone(), KEYS)
    for image, one, draws in zip(IMAGES, found, DRAWS.T.tolist(), strict=True):
        expected = TF.affine(image.permute(2, 0, 1), 30 * draws[1], [0, 0], 1 + 0.2 * draws[3], [0.0, 0.0])
        assert (one.permute(2, 0, 1) == expected).float().mean() > 0.98  # all but ties in rounding


def test_jitter_matches_torchvision():
    found = Augment(jitter=0.4)(IMAGES.clone(), KEYS)
    for image, one, (brightness, contrast, saturation) in zip(
        IMAGES, found, (1 + 0.4 * DRAWS[6:].T).tolist(), strict=True
    ):
        expected = TF.adjust_contrast(TF.adjust_brightness(image.permute(2, 0, 1) / 255, brightness), contrast)
        torch.testing.assert_close(
            one.permute(2, 0, 1) / 255, TF.adjust_saturation(expected, saturation), atol=1e-3, rtol=0
        )


def test_a_feed_normalises_and_augments_only_with_keys():
    x = IMAGES.to(torch.uint8).numpy()
    feed = Feed(
        x, np.zeros(40, int), torch.device("cpu"), normalize=([0.1, 0.2, 0.3], [0.5]), augment=Augment(flip=True)
    )
    expected = (IMAGES / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5
    torch.testing.assert_close(feed.decode(torch.arange(40)), expected)
    assert not torch.allclose(feed.decode(torch.arange(40), KEYS), expected)
    assert feed.x.dtype == torch.uint8
