"""Stands in for the driver behind pynvml. A query with no answer is "Not Supported"."""

from types import SimpleNamespace

import pynvml


def card(index=0, **answers):
    """An RTX 4080 SUPER at idle."""
    return {
        "Name": "NVIDIA GeForce RTX 4080 SUPER",
        "UUID": f"GPU-{index}abc",
        "PciInfo": SimpleNamespace(domain=0, bus=index + 1, device=0),
        "MemoryInfo": SimpleNamespace(total=16376 * 2**20),
        "CudaComputeCapability": (8, 9),
        "MaxClockInfo": 3165,
        "EnforcedPowerLimit": 320_000,
        "PowerManagementDefaultLimit": 320_000,
        "CurrPcieLinkGeneration": 1,
        "CurrPcieLinkWidth": 16,
        "MaxPcieLinkGeneration": 4,
        "MaxPcieLinkWidth": 16,
        **answers,
    }


def process(pid, megabytes):
    return SimpleNamespace(pid=pid, usedGpuMemory=megabytes * 10**6)


def install(monkeypatch, cards, init_error=None):
    def answering(query):
        def answer(handle, *arguments):
            value = handle.get(query, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
            if isinstance(value, Exception):
                raise value
            return value(*arguments) if callable(value) else value

        return answer

    def init():
        if init_error:
            raise pynvml.NVMLError(init_error)

    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            monkeypatch.setattr(pynvml, name, answering(name.removeprefix("nvmlDeviceGet")))
    for name, function in {
        "nvmlInit": init,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlSystemGetDriverVersion": lambda: "595.71.05",
        "nvmlSystemGetCudaDriverVersion": lambda: 13020,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
