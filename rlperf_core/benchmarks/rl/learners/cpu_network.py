"""The tuned learner's networks on a CPU: the same function and gradients, in less time.

tanh(x) is 2σ(2x) − 1, and torch's sigmoid is several times as fast as its tanh. The factors and
the biases are folded into the weights, so a layer is one product and one sigmoid. Activations live
in buffers that stay in the cache, with a column for each sample and a last row of ones. Work on the
weights alone is NumPy's: at that size a call costs more than its arithmetic, and torch's cost more.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Floats = NDArray[np.float32]
_through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input


def _fold(weight: Floats, bias: Floats, factor: int, out: Floats) -> None:
    """For σ(2x) as its input, in place of tanh(x)."""
    out[:, :-1] = 2 * factor * weight
    out[:, -1] = factor * (bias - weight.sum(1))


def _unfold(gradient: Floats, of_weight: Floats, of_bias: Floats) -> None:
    np.subtract(2 * gradient[:, :-1], gradient[:, -1:], out=of_weight)
    of_bias[:] = gradient[:, -1]


def _rows(count: int, samples: int) -> Tensor:
    """Rows that lie a power of two apart would compete for the same few places in the cache."""
    return torch.ones(count, samples + 16)[:, :samples]


class _Buffers:
    @torch.inference_mode(False)  # Or they could be used in no other mode.
    def __init__(self, inputs: int, width: int, samples: int) -> None:
        self.seen, self.first, self.second = (_rows(n + 1, samples) for n in (inputs, width, width))
        # Without the ones. Slicing them for each use would cost as much as a small product.
        self.bare = self.seen[:-1], self.first[:-1], self.second[:-1]
        self.given = self.seen[:-1].T
        self.spare = _rows(width, samples)


class CpuNetwork:
    """Over a `tanh_network` with one output, whose weights must change only in place.

    `gradients` must follow its own forward pass. It writes them, end to end, to `into`.
    """

    def __init__(self, network: nn.Sequential, into: Tensor | None = None) -> None:
        self._weights = [each.detach().numpy() for each in network.parameters()]
        sizes = [each.size for each in self._weights]
        parts = (torch.empty(sum(sizes)) if into is None else into).split(sizes)
        self._gradients = tuple(
            part.view(each.shape) for part, each in zip(parts, self._weights, strict=True)
        )
        self._of_weights = [each.numpy() for each in self._gradients]
        self._layers = [torch.empty(len(each), each.shape[1] + 1) for each in self._weights[::2]]
        self._folded = [each.numpy() for each in self._layers]
        self._buffers: dict[int, _Buffers] = {}
        self.fold()

    def fold(self) -> None:
        """After the weights have changed."""
        weight1, bias1, weight2, bias2, weight3, bias3 = self._weights
        first, second, last = self._folded
        first[:, :-1], first[:, -1] = 2 * weight1, 2 * bias1
        _fold(weight2, bias2, 2, second)
        _fold(weight3, bias3, 1, last)

    def __call__(self, seen: Tensor) -> Tensor:
        *shape, inputs = seen.shape
        rows = seen if len(shape) == 1 else seen.reshape(-1, inputs)
        count = rows.shape[0]
        if count not in self._buffers:
            self._buffers[count] = _Buffers(inputs, len(self._folded[0]), count)
        now = self._buffers[count]
        _, first, second = now.bare
        now.given.copy_(rows)
        torch.mm(self._layers[0], now.seen, out=first).sigmoid_()
        torch.mm(self._layers[1], now.first, out=second).sigmoid_()
        return torch.mm(self._layers[2], now.second).view(*shape, 1)

    def gradients(self, of_output: Tensor) -> tuple[Tensor, ...]:
        """Each layer's activations are overwritten with its error, once they have been used."""
        now, scale = self._buffers[of_output.shape[0]], self._folded[2][:, :-1].T
        _, first, second = now.bare
        weight1, bias1, weight2, bias2, weight3, bias3 = self._of_weights
        _unfold(torch.mv(now.second, of_output).numpy()[None], weight3, bias3)
        # The last layer's weights scale whole rows, so they are applied to the small matrices.
        _through_sigmoid(of_output, second, grad_input=second)
        _unfold(torch.mm(now.first, second.T).numpy().T * (2 * scale), weight2, bias2)
        torch.mm(torch.from_numpy((self._folded[1][:, :-1] * scale).T), second, out=now.spare)
        _through_sigmoid(now.spare, first, grad_input=first)
        of_first = 2 * torch.mm(now.seen, first.T).numpy()
        weight1[:], bias1[:] = of_first[:-1].T, of_first[-1]
        return self._gradients
