"""The CPU's frozen layers compute what torch's own do, and networks that suit them get them."""

import pytest
import torch
from helpers import assert_same_function, executor, needs_bfloat16
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models.resnet import BasicBlock

from rejectbench import Classifier, load
from rejectbench.attacks.engine import executor as executor_module
from rejectbench.attacks.engine.cpu import pixel_sums
from rejectbench.attacks.engine.cpu.dense import DenseConv, FlatLinear
from rejectbench.attacks.engine.cpu.narrow_conv import NarrowConv
from rejectbench.attacks.engine.cpu.pooling import HalvingPool, PooledConv
from rejectbench.attacks.engine.cpu.substitution import stays_in_float32
from rejectbench.attacks.engine.cpu.winograd import WinogradConv
from rejectbench.attacks.engine.fast_copy import InBfloat16, fast_copy

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def frozen_conv(*arguments):
    torch.manual_seed(0)
    return nn.Conv2d(*arguments).requires_grad_(False)


def kinds_in(network):
    return {type(layer) for layer in network.modules()}


@given(st.integers(1, 4), pairs(1, 7), pairs(1, 2), pairs(0, 3), pairs(7, 13))
def test_narrow_conv(channels, kernel, stride, padding, size):
    conv = frozen_conv(channels, 5, kernel, stride, padding)
    assert_same_function(NarrowConv(conv, size), conv, torch.rand(3, channels, *size))


@given(st.integers(1, 4), pairs(1, 5), pairs(0, 2), pairs(6, 13))
def test_pooled_conv(channels, kernel, padding, size):
    conv = frozen_conv(channels, 5, kernel, 1, padding)
    x = torch.rand(3, channels, *size)
    assert_same_function(PooledConv(conv, size), nn.Sequential(conv, nn.MaxPool2d(2)), x)


def test_a_wide_pooled_conv_before_a_relu():
    conv, x = frozen_conv(16, 32, 5), torch.rand(3, 16, 12, 12)
    fused = nn.Sequential(PooledConv(conv, (12, 12)), nn.ReLU())
    assert_same_function(fused, nn.Sequential(conv, nn.MaxPool2d(2), nn.ReLU()), x)


def test_pooling_breaks_ties_as_torch_does():
    conv, x = frozen_conv(1, 4, 3), torch.zeros(2, 1, 10, 10)
    x[1, :, 5:] = 1
    assert_same_function(PooledConv(conv, (10, 10)), nn.Sequential(conv, nn.MaxPool2d(2)), x)


def test_a_nan_passes_through_pooling():
    conv, x = frozen_conv(1, 4, 3), torch.rand(2, 1, 10, 10)
    x[0, 0, 4, 4] = torch.nan
    output = PooledConv(conv, (10, 10))(x.requires_grad_())
    output.sum().backward()
    assert output.isnan().flatten(1).any(dim=1).tolist() == [True, False]


@given(pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 2))
def test_dense_conv(size, kernel, stride, padding):
    assume(all(side + 2 * pad >= taps for side, pad, taps in zip(size, padding, kernel, strict=True)))
    conv = frozen_conv(3, 5, kernel, stride, padding)
    assert_same_function(DenseConv(conv, size), conv, torch.rand(4, 3, *size))


@pytest.mark.parametrize("shape", [(60,), (6, 10), (3, 4, 5)])
def test_flat_linear(shape):
    linear = nn.Linear(60, 7).requires_grad_(False)
    assert_same_function(FlatLinear(linear, shape), nn.Sequential(nn.Flatten(), linear), torch.rand(4, *shape))


@settings(max_examples=10)
@given(pairs(3, 13), st.integers(1, 40))
def test_winograd_conv(size, batch):
    conv = frozen_conv(64, 66, 3, 1, 1)
    assert_same_function(WinogradConv(conv, size), conv, torch.rand(batch, 64, *size))


@needs_bfloat16
def test_winograd_in_bfloat16_keeps_its_outputs_and_nearly_its_gradient():
    conv, x = frozen_conv(64, 64, 3, 1, 1), torch.randn(2, 64, 8, 8, requires_grad=True)
    exact, rough = conv(x), InBfloat16(WinogradConv(conv, (8, 8)))(x)
    slopes = [torch.autograd.grad(output, x, exact.detach())[0] for output in (exact, rough)]
    assert rough.dtype == torch.bfloat16 and (rough - exact).norm() < 0.004 * exact.norm()
    assert (slopes[0] - slopes[1]).norm() < 0.05 * slopes[0].norm()


def test_many_images_are_summed_in_parts(monkeypatch):
    monkeypatch.setattr(pixel_sums, "_TERMS_AT_ONCE", 500)
    conv = frozen_conv(1, 4, 3)
    assert_same_function(PooledConv(conv, (10, 10)), nn.Sequential(conv, nn.MaxPool2d(2)), torch.rand(11, 1, 10, 10))


def residual_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, 1, 1), nn.ReLU(), BasicBlock(64, 64), nn.MaxPool2d(2), nn.MaxPool2d(2)),
        *(BasicBlock(64, 64), nn.Flatten(), nn.Linear(256, 20)),
    ).eval()


def test_a_residual_network_gets_every_layer_that_suits():
    classifier, x = Classifier(residual_network()), torch.rand(8, 3, 8, 8)
    fast = fast_copy(classifier, x)
    assert {NarrowConv, WinogradConv, HalvingPool, DenseConv, FlatLinear} <= kinds_in(fast)
    assert_same_function(fast, classifier, x[:5])


def test_other_image_sizes_and_second_derivatives_still_work():
    layers = nn.Conv2d(1, 8, 3), nn.MaxPool2d(2), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 600)
    classifier = Classifier(nn.Sequential(*layers))
    fast = fast_copy(classifier, torch.rand(8, 1, 8, 8))
    assert {PooledConv, FlatLinear} <= kinds_in(fast)
    assert_same_function(fast, classifier, torch.rand(2, 1, 12, 12))
    x = torch.rand(2, 1, 8, 8)
    curvatures = [torch.autograd.functional.hvp(lambda x, f=f: f(x).square().sum(), x, x) for f in (fast, classifier)]
    torch.testing.assert_close(*curvatures)


def test_without_onednns_operators_the_other_rewrites_remain(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    classifier, x = Classifier(residual_network()), torch.rand(8, 3, 8, 8)
    fast = fast_copy(classifier, x)
    assert not {WinogradConv, nn.BatchNorm2d} & kinds_in(fast)
    assert_same_function(fast, classifier, x)


def test_bfloat16_is_left_out_where_the_work_stays_in_float32(mnist, monkeypatch):
    monkeypatch.setattr(executor_module, "bfloat16_is_faster", lambda device: True)
    model = executor(load("cnn"), mnist.test.x[:16] / 255)
    assert PooledConv in kinds_in(model.classifier) and model.rough is model


@pytest.mark.parametrize(("groups", "stays"), [(1, False), (32, True)])
def test_depthwise_layers_stay_in_float32(groups, stays):
    layers = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, groups=groups), nn.Flatten(), nn.Linear(128, 10)
    assert stays_in_float32(fast_copy(Classifier(nn.Sequential(*layers)), torch.rand(8, 3, 4, 4))) == stays
