"""The linear layers that the Transformers engine decodes with on a CPU."""

import pytest
import torch
from torch import nn

from rlray.models.small_batches import MAX_ROWS, speed_up_small_batches


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (1, 1), (2,), (2, 3), (1, MAX_ROWS), (MAX_ROWS + 1,)])
def test_a_layer_gives_the_plain_product_before_and_after_its_weights_change(shape, bias):
    torch.manual_seed(0)
    layer = nn.Linear(12, 20, bias).requires_grad_(False)
    speed_up_small_batches(layer)
    inputs = torch.randn(*shape, 24)[..., ::2]
    for _ in range(2):
        outputs = layer(inputs)
        torch.testing.assert_close(outputs, nn.functional.linear(inputs, layer.weight, layer.bias))
        assert outputs.is_contiguous()
        layer.weight.normal_()


def test_layers_that_are_trained_or_in_bf16_or_do_more_than_multiply_are_left_alone():
    class Subclass(nn.Linear):
        pass

    replaced = nn.Linear(4, 4)
    replaced.forward = torch.neg
    model = nn.ModuleList([replaced, Subclass(4, 4), nn.Linear(4, 4, dtype=torch.bfloat16)]).requires_grad_(False)
    model.append(nn.Linear(4, 4))
    before = [layer.forward for layer in model]
    speed_up_small_batches(model)
    assert [layer.forward for layer in model] == before
