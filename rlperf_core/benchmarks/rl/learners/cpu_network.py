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


def _rows(count: int, samples: int) -> Tensor:
    """Rows that lie a power of two apart would compete for the same few places in the cache."""
    return torch.ones(count, samples + 16)[:, :samples]


class _Buffers:
    @torch.inference_mode(False)  # Or they could be used in no other mode.
    def __init__(self, inputs: int, width: int, samples: int) -> None:
        self.seen, self.first, self.second = (_rows(n + 1, samples) for n in (inputs, width, width))
        # Without the ones. Slicing them for each use would cost as much as a small product.
        self.bare = self.seen[:-1], self.first[:-1], self.second[:-1]
        self.spare = _rows(width, samples)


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
        count, inputs = rows.shape
        if count not in self._buffers:
            self._buffers[count] = _Buffers(inputs, len(self._first), count)
        now = self._buffers[count]
        given, first, second = now.bare
        given.copy_(rows.T)
        torch.mm(self._first, now.seen, out=first).sigmoid_()
        torch.mm(self._second, now.first, out=second).sigmoid_()
        return torch.mm(self._last, now.second).view(*seen.shape[:-1], 1)

    def gradients(self, of_output: Tensor) -> tuple[Tensor, ...]:
        """Each layer's activations are overwritten with its error, once they have been used."""
        now, scale = self._buffers[len(of_output)], self._last[:, :-1].T
        _, first, second = now.bare
        of_last = torch.mv(now.second, of_output)[None]
        # The last layer's weights scale whole rows, so they are applied to the small matrices.
        _through_sigmoid(of_output.expand_as(second), second, grad_input=second)
        of_second = torch.mm(second, now.first.T).mul_(2 * scale)
        torch.mm((self._second[:, :-1] * scale).T, second, out=now.spare)
        _through_sigmoid(now.spare, first, grad_input=first)
        of_first = 2 * torch.mm(now.seen, first.T).T
        return (of_first[:, :-1], of_first[:, -1], *_unfolded(of_second), *_unfolded(of_last))
