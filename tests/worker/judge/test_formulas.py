import pytest
import torch

from torchrepro.worker.judge import formulas
from torchrepro.worker.judge.operator_kinds import Invocation


@pytest.mark.parametrize("projection", [0, 2])
def test_cudnns_lstm_takes_its_weights_as_columns_as_autocast_gives_them(projection):
    layer, x = torch.nn.LSTM(3, 5, 2, proj_size=projection), torch.randn(4, 2, 3)
    state = torch.zeros(2, 2, projection or 5), torch.zeros(2, 2, 5)
    columns = [each.detach().reshape(-1, 1) for each in layer.parameters()]
    sizes = (2, 5, projection, 2)  # cuDNN's number for an LSTM, two widths, and the layers
    options = (False, 0.0, True, False, [], None)
    arguments = (x, columns, len(columns) // 2, None, *state, *sizes, *options)
    call = Invocation.bind(torch.ops.aten._cudnn_rnn.default, arguments, {})
    torch.testing.assert_close(formulas.of(call)(call)[0], layer(x, state)[0])
