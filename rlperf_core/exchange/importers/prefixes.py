"""A tool's output without what mpirun, srun, pdsh or a log collector put before each line.

No list of launchers is kept. Whatever stands before a line that the tool is known to print is the
prefix. Apart from its timestamps and counters, it tells which process wrote a line.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby

_LONGEST, _MOST_WRITERS = 300, 2000
_WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# The parts of a prefix that differ between the lines of one process.
_VARYING = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}"
    rf"|\b{_WEEKDAY}\b|\b\d\d?[- ]{_MONTH}\b|\b{_MONTH} +\d\d?"
    r"|(?<!\d)\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?!\d)(?: [AP]M)?"
    r"|(?<![\w.]) *\d+\.\d+(?![\d.])|\d{10,}"  # Seconds since the start, or Unix time.
    r"|std(?:out|err)"
)
_NUMBER = re.compile(r"( *+\d{1,9}+)")
# Of Open MPI's --timestamp-output and --tag-output.
_MPI_TAG = re.compile(
    rf"(?:{_WEEKDAY} {_MONTH} +\d\d? \d\d:\d\d:\d\d \d{{4}})?"
    r"((?:\[[^\][\s]*,\d+\])?(?:\[[^\][\s]*:\d+\])?<std(?:out|err|diag)>:)"
)


def without_prefixes(text: str, known_line: str) -> str:
    """`known_line` is a pattern for the start of lines that the tool prints in every run.

    Where several processes ran the tool at once, their outputs are put one after another. Lines
    from anywhere else are then left out, since nothing says to which run they belong.
    """
    if not _prefixes(text, known_line):
        return text
    text = "\n".join(_rejoined(text.split("\n")))
    # The shortest first, since a longer one may hold the unfinished line of another process.
    counters = cache(partial(_counters, text))
    prefixes = _prefixes(text, known_line)
    patterns = sorted({_pattern(prefix, counters) for prefix in prefixes}, key=len)
    if not 0 < len(patterns) <= _MOST_WRITERS:
        return text
    any_prefix = re.compile("|".join(f"({pattern})" for pattern in patterns))
    lines: list[tuple[int | None, str]] = []
    for line in text.split("\n"):
        prefix = any_prefix.match(line)
        lines.append((prefix.lastindex, line[prefix.end() :]) if prefix else (None, line))
    turns = [writer for writer, _ in groupby(writer for writer, _ in lines if writer)]
    if len(turns) == len(set(turns)):
        return "\n".join(line for _, line in lines)
    outputs = defaultdict[int | None, list[str]](list)
    for writer, line in lines:
        outputs[writer].append(line)
    if not any(re.match(known_line, line) for line in outputs[None]):
        del outputs[None]
    return "\n".join(line for output in outputs.values() for line in output)


def _prefixes(text: str, known_line: str) -> set[str]:
    found = set()
    for match in re.finditer(known_line, text):
        before = text[max(0, match.start() - _LONGEST) : match.start()].rpartition("\n")[2]
        if before.strip() and len(before) < _LONGEST:
            found.add(before)
    return found


def _counters(text: str, shape: str) -> list[bool]:
    """Which numbers in prefixes of this shape never fall, as those of lines or of seconds."""
    rows = [match.groups() for match in re.finditer(f"^{shape}", text, re.MULTILINE)]
    columns = [list(map(int, column)) for column in zip(*rows, strict=True)]
    return [column == sorted(column) and column[0] < column[-1] for column in columns]


def _pattern(prefix: str, counters: Callable[[str], list[bool]]) -> str:
    """What matches this prefix at any time. An empty line may lack the spaces at its end."""
    fixed = [_NUMBER.split(part) for part in _VARYING.split(prefix.rstrip())]

    def spelt(number: Callable[[str], str]) -> str:
        return f"(?:{_VARYING.pattern})".join(
            "".join(number(text) if at % 2 else re.escape(text) for at, text in enumerate(part))
            for part in fixed
        )

    counts = iter(counters(spelt(lambda _: _NUMBER.pattern)))
    start = spelt(lambda text: r" *\d+" if next(counts, False) else re.escape(text))
    spaces = len(prefix) - len(prefix.rstrip())
    return start + (rf"(?:\s{{1,{spaces}}}|$)" if spaces else "")


def _rejoined(lines: list[str]) -> Iterator[str]:
    """Open MPI tags each write, so a line that was written in parts has tags inside it.

    The lines of other ranks may stand between those parts.
    """
    unfinished = defaultdict[str, str](str)
    for line in lines:
        outer, *parts = _MPI_TAG.split(line) if "<std" in line else [line]
        for tag, part in zip(parts[::2], parts[1::2], strict=True):
            unfinished[tag] += part
        yield outer + parts[-2] + unfinished.pop(parts[-2]) if parts else line
    yield from (tag + part for tag, part in unfinished.items())
