"""The figure in what a command printed. A number is read whole or refused, never cut short."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from statistics import median
from typing import Literal

from rich.ansi import re_ansi

from rlperf_core.analysis.times import SECONDS as SECONDS
from rlperf_core.analysis.times import seconds_in
from rlperf_core.own.line_forms import COUNTED, restated, turned

Take = Literal["last", "median"]
Span = tuple[int, int]

ANY_RATE = "/s"  # The unit of a figure that is only compared with another.
_BYTE_RATE = re.compile(r" ?([kKMGT]?)(i?)B/s")
_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}
_SCALED = rf"(?i:{COUNTED}|env|transition|fps|sps|hz)"
# As in "640 G loss: 0.3", where the letter may begin the next name.
_OR_A_NAME = r" [KG](?=-[^\W\d]| \w+[:=])"
_SIGN = r"(?:(?<![\w)\]%.-])[-−+])?"
_GROUPED = r"[1-9]\d{0,2}(?:[,_'’\u00a0\u2009\u202f]\d{3})+(?!\d)"  # noqa: RUF001
_NUMBER = re.compile(
    rf"(?P<digits>{_SIGN}(?:(?:{_GROUPED}|\d+)(?:\.\d+|\.(?=[eE][-+]?\d))?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?)"
    rf"(?:(?!{_OR_A_NAME}) ?(?P<scale>[kKMG])(?={_SCALED}|(?![\w=:])))?"
    rf"|{_SIGN}(?<![^\W\d])(?i:nan|inf(?:inity)?)(?=(?:{COUNTED})|\b)"
)
# What may be one number or several: a decimal comma, spaces or dots between thousands, a clock,
# 1m30s. Or what has a scale that is unclear: "1.2m" may be minutes or millions.
_DOUBTFUL = re.compile(
    r"(?<![\w.,/:])(?:[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?(?![\d/])|\d+(?:\.\d{3})*,\d+(?![.,]?\d)"
    r"|\d{1,3}(?:\.\d{3}){2,}|\d{1,2}(?:,\d\d)+,\d{3})"
    r"|\d+(?::\d\d)+(?:\.\d+)?(?!\d)"
    r"|\d+ ?(?:h|m|(?:hr|hour|min|minute|day)s?)(?:,| and)? ?\d+(?:\.\d+)? ?"
    r"(?:[hms]|(?:hour|min|minute|sec|second)s?)\b(?: ?\d+(?:\.\d+)?s)?"
    r"|\d+(?:\.\d+)?(?:[mBT](?![\w/=:])| ?(?i:thousand|[mb]illion|mio|mln|bn)\b"
    rf"|[kMG](?=(?!bit|byte)[a-z]{{2}}[\w-]*/s)|{_OR_A_NAME}| ?[×x*·] ?10(?:\^|\*\*|[⁻⁰¹²³⁴-⁹]))"
)
# A unit, and not the name of the next figure, as in "fps 250 min 200".
_WORD = re.compile(r" ?(?!min \d)([^\W\d]++)(?!=|: ?\d)")


class Unreadable(ValueError):
    """No figure can be read. The message completes a sentence that starts "The command"."""


def checked_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    if groups != 1:
        raise ValueError(r"it needs one group around the number, as in 'SPS: ([\d.]+)'")
    return pattern


def plain(line: str) -> str:
    return re_ansi.sub("", line) if "\x1b" in line else line


def _value(number: re.Match[str], scaled: bool = True) -> float:
    if not number["digits"]:
        return math.nan
    digits = re.sub(r"[^-+.\deE]", "", number["digits"].replace("−", "-"))
    return float(Decimal(digits) * (_SCALES.get(number["scale"], 1) if scaled else 1))


def _bytes(rate: re.Match[str]) -> float:
    return float((1024 if rate[2] else 1000) ** " KMGT".index(rate[1].upper() or " "))


def _overlapping(kind: re.Pattern[str], line: str, span: Span) -> list[re.Match[str]]:
    return [each for each in kind.finditer(line) if each.start() < span[1] and span[0] < each.end()]


def _doubts(line: str, group: Span, numbers: list[re.Match[str]]) -> Iterator[re.Match[str]]:
    for doubt in _overlapping(_DOUBTFUL, line, group):
        if not any(n.start() <= doubt.start() and doubt.end() <= n.end() for n in numbers):
            yield doubt
    for number in numbers:
        before, after = line[: number.start()][-1:], line[number.end() :]
        is_listed = before == "," or re.match(r",\d", after) or before + after[:1] in ("[]", "()")
        if is_listed and "," in number[0].replace(line[group[0] : group[1]], ""):
            yield number


@dataclass(frozen=True)
class Reader:
    pattern: re.Pattern[str]
    take: Take = "last"
    unit: str = ""
    lower_is_better: bool = False

    def figure(self, lines: Iterable[str]) -> float:
        found: list[float | Unreadable] = []
        last = ""
        for line in lines:
            if here := self._in_line(line):
                last = plain(line)
            found += here or (self._restated(plain(line), last) if last else [])
            del found[: -1 if self.take == "last" else 0]
        if not found:
            raise Unreadable(f"printed nothing that matches '{self.pattern.pattern}'")
        values = []
        for each in found:
            if isinstance(each, Unreadable):
                raise each
            values += [each] * math.isfinite(each)
        if not values:
            raise Unreadable(f"printed nan or inf as its {self.take} figure")
        return median(values)

    def _in_line(self, raw: str) -> list[float | Unreadable]:
        forms = [line := plain(raw)]
        if "/" in line:
            usual, other = (turned(line, way != self.lower_is_better) for way in (True, False))
            forms = [usual, line, other]
        for form in forms:
            if found := [self._read(form, each.span(1)) for each in self._matches(form)]:
                return found
        # The pattern may spell the colour codes out, but their own digits are no figure.
        coloured = (each.span(1) for each in self._matches(raw)) if raw != line else ()
        found = [self._read(raw, s) for s in coloured if not _overlapping(re_ansi, raw, s)]
        return found or list(self._missed(forms[0]))

    def _restated(self, line: str, like: str) -> list[float | Unreadable]:
        for form in restated(line, like):
            if found := [self._read(form, each.span(1)) for each in self._matches(form)]:
                return found
        return []

    def _matches(self, line: str) -> Iterator[re.Match[str]]:
        return (each for each in self.pattern.finditer(line) if each[1])

    def _missed(self, line: str) -> Iterator[float | Unreadable]:
        """`(\\d+) fps` must not pass over "nan fps" or "1.2k fps", and settle for an older line."""
        for stand_in in ("7", "7.7"):
            simple, end, places = "", 0, {}
            for number in _NUMBER.finditer(line):
                if not number[0].isdecimal():
                    simple, end = simple + line[end : number.start()] + stand_in, number.end()
                    places[len(simple) - len(stand_in), len(simple)] = number.span()
            spans = [each.span(1) for each in self._matches(simple + line[end:])] if places else []
            if found := [places[span] for span in spans if span in places]:
                yield from (self._read(line, span) for span in found)
                return

    def _read(self, line: str, span: Span) -> float | Unreadable:
        captured = line[span[0] : span[1]].strip()
        if re.fullmatch(r"-?\d{1,3}( \d{3})+(\.\d+)?", captured):
            return float(captured.replace(" ", ""))
        numbers = _overlapping(_NUMBER, line, span)
        for doubt in _doubts(line, span, numbers):
            if not self._is_spelt_out(line, doubt.span(), span):
                return Unreadable(
                    f"printed '{doubt[0]}', and the pattern may cut that number short. Print it "
                    "plainly, or if it is several numbers, put the others in the pattern too"
                )
        if len(numbers) != 1:
            return Unreadable(f"printed '{captured}' where the pattern's group expects a number")
        [number] = numbers
        if self._is_spelt_out(line, number.span(), span) and (own := _NUMBER.search(captured)):
            return _value(own)
        word = _WORD.match(line, number.end("digits")) if number["digits"] else None
        if word and word[1] in SECONDS:
            if size := seconds_in(self.unit):
                return _value(number) * SECONDS[word[1]] / size
            if self.unit.endswith(ANY_RATE) and not self.lower_is_better:
                way = "Give --lower-is-better" if self.unit == ANY_RATE else 'Set unit = "s"'
                return Unreadable(f"printed a time, '{number[0]} {word[1]}', and no rate. {way}")
        given, wanted = _BYTE_RATE.match(line, number.end()), _BYTE_RATE.fullmatch(self.unit)
        if given and (wanted or self.unit == ANY_RATE):
            return _value(number) * _bytes(given) / (_bytes(wanted) if wanted else 1e9)
        # A unit such as "k steps/s" has the scale in it already.
        stated = _NUMBER.match(f"1{self.unit}")
        return _value(number) / (_value(stated) if stated and number["scale"] else 1)

    def _is_spelt_out(self, line: str, whole: Span, group: Span) -> bool:
        """Whether the pattern itself asks for the text around its group, as `(\\d+)k` does."""
        if group[0] <= whole[0] and whole[1] <= group[1]:
            return False
        start, end = min(whole[0], group[0]), max(whole[1], group[1])
        bare = line[:start] + line[group[0] : group[1]] + line[end:]
        return all(each.start(1) != start for each in self._matches(bare))
