"""The fast versions compute what the plain ones do."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlperf_core.benchmarks.physics import loops, scene
from rlperf_core.benchmarks.rl.learners.cartpole import CartPoles
from rlperf_core.benchmarks.rl.learners.common import adam_on, evaluate, tanh_network
from rlperf_core.benchmarks.rl.learners.ppo import advantages_of
from rlperf_core.benchmarks.rl.learners.tuned_ppo import MAX_GRADIENT_NORM, TunedPpo, loss_of
from rlperf_core.benchmarks.rl.learners.usual import CARTPOLE
from rlperf_core.harness.benchmark import Incorrect


@pytest.mark.parametrize(("balances", "ends_by_falling"), [(False, True), (True, False)])
@pytest.mark.parametrize("seed", range(3))
def test_tensor_cartpole_follows_gymnasium_step_for_step(seed, balances, ends_by_falling):
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    seen, _ = env.reset(seed=seed)
    carts = CartPoles(1, torch.device("cpu"), torch.float64)
    terminated = truncated = False
    while not (terminated or truncated):
        # A balanced pole is chaotic, so each step starts from Gymnasium's own state.
        carts.state[:, 0] = torch.tensor(env.unwrapped.state)
        action = int(seen @ [0.1, 0.5, 10, 2] > 0) if balances else int(rng.integers(2))
        seen, _, terminated, truncated, _ = env.step(action)
        fell, timed_out = carts.advance(torch.tensor([action], dtype=torch.float64))
        np.testing.assert_allclose(carts.state[:, 0], env.unwrapped.state, rtol=0, atol=1e-12)
        assert (bool(fell), bool(timed_out)) == (terminated, truncated)
    assert terminated == ends_by_falling


def test_only_the_carts_that_ended_restart():
    carts = CartPoles(2, torch.device("cpu"))
    carts.advance(torch.ones(2))
    kept = carts.state[:, 1].clone()
    carts.restart(torch.tensor([True, False]), torch.zeros(4, 2))
    assert carts.age.tolist() == [0, 1]
    assert carts.state.T.tolist() == [[0] * 4, kept.tolist()]


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it notes each operation with its plain arguments and shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        plain = [a for a in args if isinstance(a, int | float)]
        shapes = [a.shape for a in args if isinstance(a, torch.Tensor)]
        self.calls.append((str(operation), plain, shapes))
        return operation(*args, **(kwargs or {}))


@pytest.mark.slow
def test_a_tuned_iteration_meets_the_conditions_of_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(TunedPpo, "_joined_for_cpu", lambda _: [])  # So it runs a GPU's code.
    learner = TunedPpo(torch.device("cpu"), 8, 4, 1, 2, 1e-3)

    def lasting_memory():
        moments = [t for state in learner._optimiser.state.values() for t in state.values()]
        lasting = [*learner.parameters, *moments, learner.carts.state, learner.carts.age]
        return [tensor.data_ptr() for tensor in [*lasting, learner.loss]]

    learner._iteration()
    before, recordings = lasting_memory(), []
    for seed in range(2):
        learner.restart(seed)
        with Recording() as recording:
            learner._iteration()
        recordings.append(recording.calls)
    assert recordings[0] == recordings[1]
    assert lasting_memory() == before
    reads_back = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "aten.index.")
    assert [name for name, *_ in recordings[0] if any(word in name for word in reads_back)] == []


@pytest.mark.slow
def test_the_gpus_code_and_the_cpus_learn_the_same_weights(monkeypatch):
    def trained():
        learner = TunedPpo(torch.device("cpu"), 32, 32, 1, 2, 1e-3)
        learner.restart(0)
        for _ in range(2):
            learner._iteration()
        return torch.nn.utils.parameters_to_vector(learner.parameters)

    by_hand = trained()
    monkeypatch.setattr(TunedPpo, "_joined_for_cpu", lambda _: [])
    torch.testing.assert_close(trained(), by_hand, rtol=0, atol=2e-5)


def test_advantages_stop_at_the_end_of_an_episode():
    rewards, values = torch.ones(3, 1), torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    found = advantages_of(rewards, values, torch.tensor([[0.0], [1.0], [0.0]]), CARTPOLE)
    assert found[:, 0].tolist() == pytest.approx([1.98 - 0.99 * 0.95, -1, 1.96])


def test_a_batched_population_moves_as_plain_torch_loops_do():
    model = scene.build()
    batched = loops.BatchedLoop(model, seed=0, size=4)
    batched.restart()
    start = batched.qpos.copy()
    plain = [
        loops.TorchLoop(model, 0, loops.torch_network(batched.population, n)) for n in range(4)
    ]
    for loop, qpos in zip(plain, start, strict=True):
        loop.qpos[:] = qpos
    for _ in range(300):
        for loop in (batched, *plain):
            loop.advance()
    np.testing.assert_allclose(batched.qpos, [loop.qpos for loop in plain], atol=1e-7)
    assert np.abs(batched.qpos - start).max() > 1


def test_a_staggered_population_restarts_one_individual_at_a_time():
    population, restarts = loops.BatchedLoop(scene.build(), seed=0, size=4), {}
    population.stagger()
    clocks = population._batch.bind("time").reshape(4)
    assert clocks == pytest.approx([0, 2.5, 5, 7.5])
    for step in range(scene.EPISODE_STEPS):
        population.step()
        restarts |= dict.fromkeys(np.flatnonzero(clocks < 0.015).tolist(), step)
    assert restarts == {0: 0, 3: 250, 2: 500, 1: 750}
    population.check()


def test_a_robot_senses_food_in_its_own_frame():
    qpos = np.full(21, 1e4)
    qpos[:3] = 0, 0, np.pi / 2
    qpos[15:17] = 0, 2
    ahead, left = scene.sense(qpos)[0, :2]
    assert (ahead, left) == pytest.approx((2 / 4.25, 0), abs=1e-3)


def test_a_simulation_that_diverged_or_stood_still_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to the working directory.
    loop = loops.PhysicsAlone(scene.build(), seed=0)
    with pytest.raises(Incorrect, match="nothing moved"):
        loop.check()
    loop.step()
    loop.data.qfrc_applied[0] = 1e30
    loop.step()
    with pytest.raises(Incorrect, match="diverged"):
        loop.check()


def test_an_individual_that_diverged_is_found_though_it_has_restarted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    population = loops.BatchedLoop(scene.build(), seed=0, size=4)
    population.stagger()
    population.qvel[3, 0] = 1e30
    for _ in range(300):
        population.step()
    with pytest.raises(Incorrect, match="diverged"):
        population.check()


def test_a_restart_leaves_nothing_of_the_last_episode():
    used, new = (loops.BatchedLoop(scene.build(), seed=0, size=2) for _ in range(2))
    used.stagger()
    used.restart()
    new.qpos[:] = used.qpos
    np.testing.assert_array_equal(used._batch.state, new._batch.state)


@pytest.mark.parametrize(
    ("weights", "lowest", "highest"), [([0.1, 0.5, 10, 2], 500, 500), ([0] * 4, 8, 11)]
)
def test_a_policy_is_scored_on_its_first_episodes_alone(weights, lowest, highest):
    def act(seen):
        return (seen @ torch.tensor(weights, dtype=seen.dtype) > 0).long()

    assert lowest <= evaluate(act, torch.device("cpu"), 100, seed=0) <= highest
    assert (evaluate(act, torch.device("cpu"), 100, seed=0, needed=500) == 500) == (lowest == 500)


def test_networks_in_float32_give_the_same_controls():
    exact, quick = (loops.BatchedLoop(scene.build(), 0, 8, kind) for kind in ("float64", "float32"))
    exact.stagger()
    controls = [each.population.steer(exact.qpos) for each in (exact, quick)]
    np.testing.assert_allclose(*controls, atol=2e-5)
    assert np.abs(controls[0]).max() > 0.5


def test_replayed_physics_follows_the_population_or_is_refused():
    population = loops.BatchedLoop(scene.build(), seed=0, size=8)
    population.stagger()
    replay = loops.Replay(population)
    replay.step()
    replay.check()
    assert replay.work == 8 * 50
    replay._controls *= -1
    replay.step()
    with pytest.raises(Incorrect, match="left the population's path"):
        replay.check()


@pytest.mark.parametrize("advantage", [0.01, 100])
@pytest.mark.slow
def test_the_cpu_learner_has_the_gradients_of_plain_tanh_networks(advantage):
    torch.manual_seed(0)
    learner = TunedPpo(torch.device("cpu"), 32, 16, 1, 2, 0.02)
    rows = learner._collect().flatten(0, 1)
    for _ in range(3):  # So that some ratios are clipped, and no bias is zero.
        learner.iterate()
    rows[:, 6] *= advantage
    plain = [*learner.actor.parameters(), *learner.critic.parameters()]
    loss = loss_of(learner.actor(rows[:, :4]), learner.critic(rows[:, :4]), rows)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(plain, MAX_GRADIENT_NORM)
    assert float(learner.differentiate(rows)) == pytest.approx(loss.item(), rel=1e-3, abs=1e-6)
    expected = torch.cat([each.grad.flatten() for each in plain])
    torch.testing.assert_close(learner.parameters[0].grad, expected, rtol=1e-3, atol=1e-5)


def test_the_smoke_tests_optimiser_takes_the_steps_of_torchs_adam():
    ours = tanh_network(3, 1)
    theirs, seen = copy.deepcopy(ours), torch.randn(8, 4)
    descend = adam_on(list(ours.parameters()), 1e-3)
    optimiser = torch.optim.Adam(theirs.parameters(), 1e-3)
    for _ in range(5):
        descend(ours(seen).square().mean())
        optimiser.zero_grad()
        theirs(seen).square().mean().backward()
        optimiser.step()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
