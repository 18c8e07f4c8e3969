"""Units of time, as programs print them."""

import re

_SPELLINGS = {
    1e-9: "ns nsec nanosecond nanoseconds",
    1e-6: "us µs μs usec microsecond microseconds",
    1e-3: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "min mins minute minutes",
    3600: "h hr hrs hour hours",
}
SECONDS = {word: size for size, words in _SPELLINGS.items() for word in words.split()}


def seconds_in(unit: str) -> float | None:
    """For a time, also one for each of something: "ms", "s/step" or "seconds per epoch"."""
    return SECONDS.get(re.split("/| per ", unit)[0].strip())
