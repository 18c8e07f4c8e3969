"""Reading /proc and /sys, live or from a copy. A file that cannot be read is an unknown."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    source: str
    point: str
    filesystem: str
    options: tuple[str, ...]
    root: str = "/"


@dataclass(frozen=True)
class Sysroot:
    root: Path = Path("/")

    @property
    def live(self) -> bool:
        return self.root == Path("/")

    def path(self, name: str | Path) -> Path:
        """`name` under the root. A Path is taken to be there already."""
        return name if isinstance(name, Path) else self.root / name.lstrip("/")

    def text(self, name: str | Path) -> str | None:
        try:
            return self.path(name).read_text(errors="replace").strip("\0 \t\n") or None
        except OSError:
            return None

    def number(self, name: str | Path) -> int | None:
        try:
            return int(self.text(name) or "")
        except ValueError:
            return None

    def cpus(self, name: str | Path) -> set[int]:
        return parse_cpu_list(self.text(name) or "")

    def table(self, name: str | Path, separator: str | None = None) -> dict[str, str]:
        """A file of `key value` lines. The first of a repeated key wins."""
        rows = (line.split(separator, 1) for line in reversed((self.text(name) or "").splitlines()))
        return {row[0].strip(): row[1].strip() for row in rows if len(row) == 2}

    def mounts(self) -> list[Mount]:
        found = []
        for line in (self.text("proc/self/mountinfo") or "").splitlines():
            head, _, tail = (part.split() for part in line.partition(" - "))
            if len(head) >= 5 and len(tail) >= 3:
                point = head[4].replace("\\040", " ")
                found.append(Mount(tail[1], point, tail[0], tuple(tail[2].split(",")), head[3]))
        rows = (line.split() for line in (self.text("proc/mounts") or "").splitlines())
        return found or [Mount(r[0], r[1], r[2], tuple(r[3].split(","))) for r in rows if r[3:]]


def parse_cpu_list(text: str) -> set[int]:
    """The kernel's list format, "0-3,8". Anything else is an empty set."""
    cpus: set[int] = set()
    for part in text.split(","):
        first, _, last = part.strip().partition("-")
        if not first.isdecimal() or (last and not last.isdecimal()):
            return set()
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus
