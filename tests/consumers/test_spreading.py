import pytest
import torch

from rollbook.consumers.trainer.spreading import spread


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_value_still_rounds_to_its_own_bits(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()].repeat(40)
    assert torch.equal(spread(values, dtype).to(dtype).view(torch.int16), values.view(torch.int16))


def test_float32_weights_stay_as_they_are():
    values = torch.linspace(-1, 1, 99)
    assert torch.equal(spread(values, torch.float32), values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_far_below_the_rounding_moves_the_rounded_weights_as_much_on_average(dtype):
    values = torch.linspace(0.6, 0.9, 10**6).to(dtype)
    moved = (spread(values, dtype) + 2e-5).to(dtype).double() - values.double()
    assert moved.mean() == pytest.approx(2e-5, rel=0.05)
