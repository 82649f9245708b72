import copy

import pytest
import torch
from torch import nn

from rollbook.consumers.models import cpu

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="oneDNN is used on x86 alone"
)


def pair(*, trained, bias=True):
    torch.manual_seed(0)
    plain = nn.Linear(256, 300, bias)
    quick = copy.deepcopy(plain)
    cpu.use_onednn(quick, trained=trained)
    assert type(quick) is not nn.Linear
    return plain, quick


def outcome(layer, inputs):
    inputs, layer.weight.grad = inputs.clone().requires_grad_(), None
    outputs = layer(inputs[:, -3:])
    return [outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_a_trained_layer_has_the_plain_one_s_gradients_and_the_same_bits_each_time(rows, bias):
    plain, quick = pair(trained=True, bias=bias)
    inputs = torch.randn(rows, 5, 256)
    torch.testing.assert_close(outcome(quick, inputs), outcome(plain, inputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(outcome(quick, inputs), outcome(quick, inputs), atol=0, rtol=0)


@pytest.mark.parametrize("rows", [0, 7])
def test_a_served_layer_follows_each_change_of_its_weight(rows):
    plain, quick = pair(trained=False)
    inputs = torch.randn(rows, 5, 256)[:, -1:]
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(quick(inputs), plain(inputs), atol=1e-4, rtol=1e-4)
        quick.weight.detach().copy_(plain.weight.detach().normal_())
