"""The other ways to write a printed line.

Programs change a figure's unit or padding as its size changes. A pattern that then no longer
matched would leave an older line to stand for the last.
"""

import re
from collections.abc import Iterator

from rlperf_core.analysis.times import SECONDS

COUNTED = "it|iter|step|batch|epoch|episode|sample|frame|update|token|samp|obs|tok|img"
_SIZE = r"(?<![\d,.])(\d+(?:\.\d+)?)( ?)"
_USUAL_UNITS = ("ns", "us", "µs", "ms", "s", "min")
_TIME = re.compile(rf"{_SIZE}({'|'.join(_USUAL_UNITS)})\b")


def turned(line: str, to_rate: bool, noun: str = f"(?:{COUNTED})s?") -> str:
    """A progress bar turns from it/s to s/it once a step takes over a second."""

    def turn(found: re.Match[str]) -> str:
        size, space, each = found.groups()
        unit = f"{each}/s" if to_rate else f"s/{each}"
        return f"{1 / float(size):.12f}{space}{unit}" if float(size) else found[0]

    return re.sub(rf"{_SIZE}s/({noun})\b" if to_rate else rf"{_SIZE}({noun})/s\b", turn, line)


def _in_other_units(line: str) -> Iterator[str]:
    for unit in _USUAL_UNITS if _TIME.search(line) else ():

        def convert(time: re.Match[str], unit: str = unit) -> str:
            return f"{float(time[1]) * SECONDS[time[3]] / SECONDS[unit]:.9f}{time[2]}{unit}"

        form = _TIME.sub(convert, line)
        yield from (form, form.replace(".000000000", ""))


def _words(line: str) -> set[str]:
    return set(re.findall(r"[^\W\d]+", line)) - SECONDS.keys()


def restated(line: str, like: str) -> Iterator[str]:
    """Only a line with the same words as `like` is a later state of it."""
    if _words(line) == _words(like):
        yield (tidy := re.sub(r"[ \t]+", " ", line))
        yield from (turned(tidy, way, r"[^\W\d]+") for way in (True, False))
        yield from _in_other_units(tidy)
