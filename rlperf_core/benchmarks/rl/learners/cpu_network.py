"""The tuned learner's networks on a CPU: the same function and gradients, in less time.

tanh(x) is 2σ(2x) − 1, and torch's sigmoid is several times as fast as its tanh. The factors and
the biases are folded into the weights, so a layer is one product and one sigmoid. Activations live
in buffers that stay in the cache, with a column for each sample and a last row of ones.
"""

import torch
from torch import Tensor, nn

_through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input


def _after_sigmoid(weight: Tensor, bias: Tensor) -> Tensor:
    """For σ(2x) as its input, in place of tanh(x)."""
    return torch.cat((2 * weight, (bias - weight.sum(1))[:, None]), 1)


def _unfolded(gradient: Tensor) -> tuple[Tensor, Tensor]:
    return 2 * gradient[:, :-1] - gradient[:, -1:], gradient[:, -1]


class _Buffers:
    def __init__(self, inputs: int, width: int, samples: int) -> None:
        self.seen = torch.ones(inputs + 1, samples)
        self.first, self.second = torch.ones(2, width + 1, samples)


class CpuNetwork:
    """Over a `tanh_network` with one output. `gradients` must follow its own forward pass."""

    def __init__(self, network: nn.Sequential) -> None:
        self._parameters = list(network.parameters())
        self._buffers: dict[int, _Buffers] = {}
        self.fold()

    @torch.no_grad()
    def fold(self) -> None:
        """After the weights have changed."""
        weight1, bias1, weight2, bias2, weight3, bias3 = self._parameters
        self._first = 2 * torch.cat((weight1, bias1[:, None]), 1)
        self._second = 2 * _after_sigmoid(weight2, bias2)
        self._last = _after_sigmoid(weight3, bias3)

    def __call__(self, seen: Tensor) -> Tensor:
        rows = seen.reshape(-1, seen.shape[-1])
        if len(rows) not in self._buffers:
            self._buffers[len(rows)] = _Buffers(rows.shape[1], len(self._first), len(rows))
        now = self._buffers[len(rows)]
        now.seen[:-1] = rows.T
        torch.mm(self._first, now.seen, out=now.first[:-1]).sigmoid_()
        torch.mm(self._second, now.first, out=now.second[:-1]).sigmoid_()
        return torch.mm(self._last, now.second).view(*seen.shape[:-1], 1)

    def gradients(self, of_output: Tensor) -> tuple[Tensor, ...]:
        """Each layer's activations are overwritten with its error, once they have been used."""
        now, error = self._buffers[len(of_output)], of_output.reshape(1, -1)
        first, second, scale = now.first[:-1], now.second[:-1], self._last[:, :-1].T
        of_last = torch.mv(now.second, error[0])[None]
        # The last layer's weights scale whole rows, so they are applied to the small matrices.
        _through_sigmoid(error.expand_as(second), second, grad_input=second)
        of_second = torch.mm(second, now.first.T).mul_(2 * scale)
        _through_sigmoid((self._second[:, :-1] * scale).T @ second, first, grad_input=first)
        of_first = 2 * torch.mm(now.seen, first.T).T
        return (of_first[:, :-1], of_first[:, -1], *_unfolded(of_second), *_unfolded(of_last))
