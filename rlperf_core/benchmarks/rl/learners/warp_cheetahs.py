"""The cheetahs in MuJoCo Warp, on the device that the policy runs on."""

import mujoco_warp as mjw
import torch
import warp as wp

from rlperf_core.benchmarks.physics.warp import worlds
from rlperf_core.benchmarks.rl.learners.cheetahs import FRAME_SKIP, Cheetahs, cheetah_model

# Eight capsules touch the floor in two points at most, each with four constraints. Six joints have
# limits.
_CONTACTS, _CONSTRAINTS = 16, 16 * 4 + 6


class WarpCheetahs(Cheetahs):
    def __init__(self, count: int, device: torch.device) -> None:
        worlds.open_device(on_gpu := device.type == "cuda")
        model = cheetah_model()
        self._model = mjw.put_model(model)
        self._model.opt.warn_overflow = 0
        self._data = data = mjw.make_data(model, count, nconmax=_CONTACTS, njmax=_CONSTRAINTS)
        with wp.ScopedCapture() as capture:
            for _ in range(FRAME_SKIP):
                mjw.step(self._model, data)
        self._graph = capture.graph
        # On torch's own stream, the physics and the policy need not wait for the host.
        self._stream = wp.stream_from_torch(device) if on_gpu else None
        wp.synchronize()
        super().__init__(model, *map(wp.to_torch, (data.qpos, data.qvel, data.ctrl)))

    def _simulate(self) -> None:
        wp.capture_launch(self._graph, stream=self._stream)

    def require_sound(self) -> None:
        worlds.require_sound(self._data)
