"""What joins two GPUs, as NVML tells it."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import pynvml

from rlperf_core.hardware import nvml
from rlperf_core.hardware.nvml import ask, nvml_handle
from rlperf_core.records.results import Labels

NVLINK, PCIE, HOST = "NVLink", "PCIe peer-to-peer", "host memory"
UNKNOWN = "a path that the driver does not show"
ACROSS_SOCKETS, DESPITE_NVLINK = "across sockets", "despite NVLink"
_SWITCHED = "through a switch"
_ROUTES = {0: "on one board", 10: "under one switch", 20: "under several switches"}
_ROUTES |= {30: "through one host bridge", 40: "within one socket", 50: ACROSS_SOCKETS}
# As far as NCCL uses PCIe peer-to-peer by default (src/graph/paths.cc).
UNDER_SWITCHES = (_ROUTES[0], _ROUTES[10], _ROUTES[20])
_READ, _WRITE = 0, 1  # pynvml's own constant for the first is a tuple.


class Path(NamedTuple):
    medium: str
    route: str
    limit_gb_s: int = 0  # One way, where NVLink's speed is known.

    def labels(self) -> Labels:
        return {key: value for key, value in self._asdict().items() if value}

    def through_the_host(self) -> "Path":
        return Path(HOST, "" if self.medium == NVLINK else self.route)


def _weakest(paths: Sequence[Path]) -> Path:
    def strength(path: Path) -> tuple[int, int, int]:
        distance = next((level for level, route in _ROUTES.items() if route == path.route), 0)
        return (HOST, UNKNOWN, PCIE, NVLINK).index(path.medium), -distance, path.limit_gb_s

    return min(paths, key=strength)


def path_among(cards: Sequence[int]) -> Path:
    """The weakest path within a group, with the limit that holds for a ring through all of it."""
    paths = {frozenset(pair): path_between(*pair) for pair in combinations(cards, 2)}
    weakest = _weakest(list(paths.values()))
    if any(path.medium != NVLINK or path.route == _SWITCHED for path in paths.values()):
        return weakest
    # Where every pair is joined directly, NCCL lays its rings over all of each card's links.
    totals = [sum(paths[pair].limit_gb_s for pair in paths if card in pair) for card in cards]
    return weakest._replace(limit_gb_s=min(totals))


@cache
def _far_ends(index: int) -> list[str | None]:
    """Of each NVLink that is up: a card's bus id, or "switch"."""

    def end(handle: Any, link: int) -> str | None:
        if ask("DeviceGetNvLinkRemoteDeviceType", handle, link) == nvml.NVSWITCH:
            return "switch"
        return nvml.bus_id(ask("DeviceGetNvLinkRemotePciInfo", handle, link))

    with nvml_handle(index) as handle:
        states = nvml.nvlink_states(handle)
        return [end(handle, link) for link, is_up in states.items() if is_up]


def has_peer_to_peer(one: int, other: int) -> bool | None:
    with nvml_handle(one) as ours, nvml_handle(other) as theirs:
        answers = [ask("DeviceGetP2PStatus", ours, theirs, way) for way in (_READ, _WRITE)]
    return None if None in answers else not any(answers)


def path_between(one: int, other: int) -> Path:
    with nvml_handle(one) as ours, nvml_handle(other) as theirs:
        route = _ROUTES.get(ask("DeviceGetTopologyCommonAncestor", ours, theirs), "")
        address = nvml.bus_id(ask("DeviceGetPciInfo", theirs))
        direct = _far_ends(one).count(address) if address else 0
        switched = min(_far_ends(number).count("switch") for number in (one, other))
        links, is_direct = direct or switched, has_peer_to_peer(one, other)
        if is_direct is None:
            return Path(UNKNOWN, route)
        if not is_direct:
            return Path(HOST, DESPITE_NVLINK if links else route)
        if not links:
            return Path(PCIE, route)
        fields = [
            (pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, 0),
            (pynvml.NVML_FI_DEV_NVLINK_GET_SPEED, 0),
        ]
        megabytes = next(filter(None, nvml.values_of(ask("DeviceGetFieldValues", ours, fields))), 0)
        return Path(NVLINK, f"× {direct}" if direct else _SWITCHED, links * megabytes // 1000)
