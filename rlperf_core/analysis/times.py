"""Units of time, and the names of times and rates, as programs print them."""

import re
from typing import Literal

_SPELLINGS = {
    1e-9: "ns nsec nanosecond nanoseconds",
    1e-6: "us µs μs usec microsecond microseconds",
    1e-3: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "min mins minute minutes",
    3600: "h hr hrs hour hours",
}
SECONDS = {word: size for size, words in _SPELLINGS.items() for word in words.split()}

Kind = Literal["time", "rate", "merit"]

_UNIT = f"(?:{'|'.join(SECONDS)})"
_PIECE = "(?:step|it|iter|iteration|batch|epoch|episode|sample|frame|update|token|rollout|call|op)"
_AMOUNT = (
    rf"(?:(?:time|env)?{_PIECE}e?s|it|toks?|imgs?|images|obs|reqs?|requests|bytes|[kmgt]i?b"
    r"|transitions|examples|games|seqs?)"
)
_TIME = (
    r"(?:(?!real|life)[a-z]*time(?! steps\b)|timings?|timers?|latency|latencies|duration|elapsed"
    r"|wall|wallclock|took|takes|spent|delay|eta|dt|ttft|tpot)"
)
# Each is searched for in a name's words, in which "/" is a word. The first that is found decides.
_SIGN_TEXTS: tuple[tuple[Kind, str], ...] = (
    ("time", rf"{_TIME} (?:(?:per )?\d+ {_AMOUNT}|per {_PIECE})|per {_PIECE} (?:{_UNIT}|{_TIME})"),
    ("rate", rf"(?:per|each|{_AMOUNT} /) (?:\w+ )?(?:{_UNIT}|{_TIME})|{_AMOUNT} (?:a )?(?:s|sec)"),
    ("time", rf"{_UNIT} (?:/|per) {_PIECE}s?|{_TIME} / {_UNIT}"),
    ("rate", r"/ (?:s|sec|second|minute|h|hr|hour)|[kmg]?(?:[fstqribuw]ps|hz)|iops|[gt]?flops"),
    ("merit", r"throughput|bandwidth|speed ?up|factor|ratio|x real time"),
    ("time", rf"(?!(?:min|h|us|ns|s)\b){_UNIT}|(?:{_PIECE}|{_TIME}|total) (?:s|us|ns)|^real$"),
    ("merit", r"speed|rate|efficiency|[hm]fu"),
    ("time", rf"{_TIME}|^t {_PIECE}|{_PIECE} cost"),
    ("merit", r"scores?|rewards?|returns?|acc|accuracy"),  # `time/reward` is how long they took.
)
_SIGNS = [(kind, re.compile(rf"(?<!\S)(?:{text})(?!\S)")) for kind, text in _SIGN_TEXTS]


def seconds_in(unit: str) -> float | None:
    """For a time, also one for each of something: "ms", "s/step" or "seconds per epoch"."""
    return SECONDS.get(re.split("/| per ", unit)[0].strip())


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)  # elapsedTime
    # In brackets these are units. Elsewhere "min" may be a minimum, and "s" a plural's end.
    spaced = re.sub(r"(?<!\w)[(\[](?:min|h|[un]?s)[)\]]", " seconds ", spaced)
    spaced = re.sub(r"_[un]?s\b(?!/)", " sec", spaced)  # update_s
    return " ".join(re.findall(r"/|[^\W_]+", spaced.lower()))


def kind_named(name: str) -> Kind | None:
    """Say what a figure with this name is. A merit is a speed or a score, in no stated unit."""
    words = _words(name)
    return next((kind for kind, sign in _SIGNS if sign.search(words)), None)
