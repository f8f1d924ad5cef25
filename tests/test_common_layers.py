"""Layers of well-known models that need something special to train stacked and replayed."""

import pytest
import torch
import zoo
from oracle import assert_matches_plain_loop, make_lanes, make_trainer, run
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torchvision.ops import stochastic_depth
from zoo import Odd

from vmfl.engine.intercept import Intercept
from vmfl.engine.noise import keyed_noise

pytestmark = pytest.mark.accelerations


def asserting(self, x):
    torch._assert(x.dim() == 2, f"expected a batch of vectors, and got {x.shape}")
    return self.a(x)


def on_an_image(*layers):
    """The 64 features become an image of 8x8, which has a gradient."""
    image = nn.Linear(64, 64), nn.Unflatten(1, (1, 8, 8))
    return Odd(lambda s, x: s.c(x), c=nn.Sequential(*image, *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


MODELS = {
    "an assertion that names the batch's shape": lambda: Odd(asserting),
    "weight norm": lambda: Odd(lambda s, x: s.c(x), c=weight_norm(nn.Linear(64, 8))),
    "spectral norm": lambda: Odd(lambda s, x: s.c(x), c=spectral_norm(nn.Linear(64, 8))),
    "a kernel over whole rows": lambda: on_an_image(nn.Conv2d(1, 8, (3, 8), padding=(1, 0))),
    "a transposed convolution": lambda: on_an_image(
        nn.Conv2d(1, 4, 3), nn.ConvTranspose2d(4, 8, 3, 2, 1, output_padding=1, groups=2), nn.ELU()
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_stacked_and_replayed(name, caplog):
    lanes = make_lanes([9, 14, 6], 4, lr=0.05)
    trainer, _ = assert_matches_plain_loop(*zoo.case(MODELS[name], zoo.VECTOR, 29), lanes, 4)
    assert trainer.execution.width > 1 and "replay" in trainer.path.used and not caplog.records


def test_a_convolution_in_three_dimensions_trains_a_lane_at_a_time():
    case = zoo.case(lambda: nn.Sequential(nn.Conv3d(1, 3, 2), nn.Flatten()), (1, 2, 2, 2), 15)
    trainer, _ = assert_matches_plain_loop(*case, make_lanes([9, 6], 4), 4)
    assert "one_lane" in trainer.path.used


def test_stochastic_depth_keeps_each_sample_with_its_chance():
    with Intercept(keyed_noise(torch.tensor(5))):
        kept = stochastic_depth(torch.ones(20_000, 2), 0.25, "row")
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and torch.equal(kept[:, 0], kept[:, 1])
    assert float((kept > 0).float().mean()) == pytest.approx(0.75, abs=0.01)  # three standard errors


def skipping(self, x):
    return self.a(x) + stochastic_depth(self.b(x), 0.5, "row", self.training)


def reading_the_tensor_it_drew_into(self, x):
    mask = x.new_ones(len(x), 1)
    mask.bernoulli_(0.5)
    return self.a(x) + self.b(x) * mask


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("body", "stacked"), [(skipping, True), (reading_the_tensor_it_drew_into, False)])
def test_random_masks_are_those_of_the_plain_loop(body, stacked, device):
    module, x, y = zoo.case(lambda: Odd(body), zoo.VECTOR, 29)
    lanes = make_lanes([9, 14, 6], 4, lr=0.05)
    trainer, loop = (make_trainer(module, x, y, lanes, 4, device=device, plain=plain) for plain in (False, True))
    found, expected = run(trainer, lanes), run(loop, lanes)
    torch.testing.assert_close(found.sums.params, expected.sums.params, atol=1e-5, rtol=0)
    assert (found.fallback is None and trainer.path is not None) == stacked
