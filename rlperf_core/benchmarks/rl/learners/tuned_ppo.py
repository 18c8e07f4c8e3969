"""PPO with nothing in its way: tensor environments, large batches, and one CUDA graph on a GPU.

The networks and the clipped objective are the reference's. An iteration has fixed shapes, reads
nothing back to the host, and keeps all lasting state in tensors that it updates in place.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlperf_core.benchmarks.rl.learners.cartpole import CartPoles
from rlperf_core.benchmarks.rl.learners.common import evaluate, tanh_network
from rlperf_core.benchmarks.rl.learners.cpu_network import CpuNetwork
from rlperf_core.benchmarks.rl.learners.graphs import Graphed, fused_adam

# A long horizon halves the time to solve: a cart that drifts off the track takes 200 steps to go.
GAMMA, LAMBDA, CLIP, MAX_GRADIENT_NORM = 0.995, 0.98, 0.2, 0.5
# With rewards of this size, values lie in 0 to 1 and the critic needs no time to grow.
REWARD = 1 - GAMMA


class TunedPpo:
    def __init__(
        self,
        device: torch.device,
        envs: int,
        steps: int,
        epochs: int,
        minibatches: int,
        learning_rate: float,
    ) -> None:
        self.device, self.batch = device, envs * steps
        self._steps, self._epochs, self._minibatches = steps, epochs, minibatches
        # With two actions, one logit says it all.
        self.actor = tanh_network(1, last_gain=0.01).to(device)
        self.critic = tanh_network(1, last_gain=0.1).to(device)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        on_gpu = device.type == "cuda"
        self._on_cpu = [] if on_gpu else self._joined_for_cpu()
        networks: Sequence[Callable[[Tensor], Tensor]] = self._on_cpu or (self.actor, self.critic)
        self._logits, self._values = networks
        self._optimiser = fused_adam(self.parameters, learning_rate, device, eps=1e-5)
        self.carts = CartPoles(envs, device)
        self.loss = torch.zeros((), device=device)
        self._graph = Graphed(self._iteration, device)
        self._graph.capture()

    def _joined_for_cpu(self) -> list[CpuNetwork]:
        """As one vector, the weights cost the optimiser one call and not twelve."""
        joined = nn.Parameter(nn.utils.parameters_to_vector(self.parameters).detach())
        nn.utils.vector_to_parameters(joined.detach(), self.parameters)
        self.parameters, self._gradient = [joined], torch.zeros_like(joined)
        of_actor, of_critic = self._gradient.chunk(2)
        return [CpuNetwork(self.actor, of_actor), CpuNetwork(self.critic, of_critic)]

    @torch.inference_mode()
    def restart(self, seed: int) -> None:
        """Forget everything, in place, so that the captured graph stays valid."""
        torch.manual_seed(seed)
        self.actor.load_state_dict(tanh_network(1, last_gain=0.01).state_dict())
        self.critic.load_state_dict(tanh_network(1, last_gain=0.1).state_dict())
        for state in self._optimiser.state.values():
            for tensor in state.values():
                tensor.zero_()
        self.carts.reset()
        self._weights_changed()

    def _weights_changed(self) -> None:
        for network in self._on_cpu:
            network.fold()

    def iterate(self) -> None:
        with torch.inference_mode(bool(self._on_cpu)):
            self._graph()

    def act(self, seen: Tensor) -> Tensor:
        """The most likely action."""
        return (self._logits(seen)[:, 0] > 0).long()

    def rehearse(self, episodes: int, needed: float = 0) -> float:
        """The greedy policy's mean return over whole episodes, new ones each time."""
        return evaluate(self.act, self.device, episodes, int(torch.randint(2**31, ())), needed)

    def _iteration(self) -> None:
        table = self._collect()
        for _ in range(self._epochs):
            # Minibatches take whole carts, which are independent, so no shuffle is needed.
            for rows in table.chunk(self._minibatches, dim=1):
                self._update(rows.reshape(-1, rows.shape[-1]))

    @torch.no_grad()
    def _collect(self) -> Tensor:
        """A row for each step of each cart: what it saw, did and should have expected."""
        carts, count, steps = self.carts, self.carts.state.shape[1], self._steps
        states = torch.empty(steps + 1, 4, count, device=self.device)
        seen = states.mT
        # An action is 1 where its logit beats logistic noise: all draws happen in two calls.
        noise = torch.rand(steps, count, 1, device=self.device).logit_(1e-7)
        fresh = torch.empty(steps, 4, count, device=self.device).uniform_(-0.05, 0.05)
        happened = []
        for state, rows, to_beat, starts in zip(states, seen, noise, fresh, strict=False):
            state.copy_(carts.state)
            logit = self._logits(rows)
            push = to_beat.lt_(logit).view(-1)
            fallen, timed_out = carts.advance(push)
            over = fallen | timed_out
            happened.append((logit, push, fallen, over))
            carts.restart(over, starts)
        states[steps] = carts.state
        logits, pushes, fell, ended = (
            torch.cat(each).view(steps, count) for each in zip(*happened, strict=True)
        )

        values = torch.cat([self._values(rows)[..., 0] for rows in seen.chunk(self._minibatches)])
        # A time-out is no failure: the last state's own value stands in for what would follow.
        following = torch.where(ended, values[:-1] * ~fell, values[1:])
        advantages = REWARD + GAMMA * following - values[:-1]
        by_step, carry = advantages.unbind(), (~ended * (GAMMA * LAMBDA)).unbind()
        for t in reversed(range(steps - 1)):
            by_step[t].addcmul_(carry[t], by_step[t + 1])
        targets = advantages + values[:-1]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        signs = pushes * 2 - 1
        columns = (signs, functional.logsigmoid(logits * signs), advantages, targets)
        return torch.cat((seen[:-1], torch.stack(columns, dim=-1)), dim=-1)

    def _update(self, rows: Tensor) -> None:
        loss = self.differentiate(rows)
        self._optimiser.step()
        self._weights_changed()
        self.loss.copy_(loss.detach())

    def differentiate(self, rows: Tensor) -> Tensor:
        """Give `parameters` the clipped gradients of the loss, and return the loss."""
        if self._on_cpu:
            return self._differentiate_on_cpu(rows)
        seen = rows[:, :4].contiguous()
        loss = loss_of(self.actor(seen), self.critic(seen), rows)
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        return loss

    def _differentiate_on_cpu(self, rows: Tensor) -> Tensor:
        """`loss_of` and its derivative, written out: autograd would add a tenth to the time."""
        seen, (sign, old_log_prob, advantage, target) = rows[:, :4], rows.numpy().T[4:].copy()
        actor, critic = self._on_cpu
        # One network at a time, while its activations are still in the cache.
        chance = actor(seen).view(-1).mul_(torch.from_numpy(sign)).sigmoid_().numpy()
        ratio = chance / np.exp(old_log_prob)
        gain = ratio * advantage
        kept = np.minimum(gain, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        actor.gradients(torch.from_numpy((chance - 1) * sign * gain * (gain == kept)))
        error = critic(seen).numpy()[:, 0] - target
        critic.gradients(torch.from_numpy(2 * error))
        summed, count = self._gradient.numpy(), len(error)
        norm = float(np.linalg.norm(summed)) / count
        summed *= min(1.0, MAX_GRADIENT_NORM / (norm + 1e-6)) / count
        self.parameters[0].grad = self._gradient
        return torch.tensor((error @ error - kept.sum()) / count)


def loss_of(logits: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    sign, old_log_prob, advantage = rows[:, 4:7].T.contiguous()
    ratio = (functional.logsigmoid(logits.view(-1) * sign) - old_log_prob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain.mean() + functional.mse_loss(values.view(-1), rows[:, 7])
