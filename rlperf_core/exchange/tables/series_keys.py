"""Which columns split a table's rows into series."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import groupby, pairwise
from statistics import median

from rlperf_core.errors import UsageError
from rlperf_core.exchange.tables.headings import plain, role_of
from rlperf_core.exchange.tables.metric_columns import is_a_figure, numbers_in
from rlperf_core.exchange.tables.row_order import Columns
from rlperf_core.exchange.tables.sheet import ErrorAt, Series

_WORKLOAD = re.compile(r"env|environment|task|scene|workload|benchmark|test|case")
_NVIDIA_SMI = re.compile(r"(clocks|temperature|utilization|memory|power|pcie|ecc|fan)\.")
_REMARK = re.compile(r"verdict|status|result|reason|profile|notes?|comments?|day|units?")


def find_keys(columns: Columns, ordering: Collection[str], metrics: Collection[str]) -> list[str]:
    """`metrics` are the columns that the user has called so."""
    stamps = [
        texts for name, texts in columns.items() if name in ordering or role_of(name) == "number"
    ]
    moments, keys = list(zip(*stamps, strict=True)), list[str]()

    def series(names: Sequence[str]) -> int:
        return len(set(zip(*(columns[name] for name in names), strict=True))) or 1

    for name, texts in columns.items():
        is_free = name not in ordering and name not in metrics and 1 < len(set(texts)) < len(texts)
        # A card's name beside its index only says the same again.
        if is_free and _is_a_key(name, texts, moments) and series([*keys, name]) > series(keys):
            keys.append(name)
    return keys


def _is_a_key(name: str, texts: Sequence[str], moments: Sequence[object]) -> bool:
    """What changes once and stays, such as a new model of card, is a change to catch."""
    role, words, numbers = role_of(name), plain(name), numbers_in(texts[:50])
    if numbers and (role is None or is_a_figure(name, numbers)):
        return False
    fewest, takes_turns = min(Counter(texts).values()), _alternates(texts)
    # Rows that share a date or a run's number are figures of different things.
    is_shared = len(set(moments)) < len(moments)
    tells_apart = is_shared and len(set(zip(moments, texts, strict=True))) == len(texts)
    is_id = all(text.isdecimal() and int(text[:9]) < 64 for text in texts)
    if (role == "card" and (is_id or not numbers or words == "serial")) or (
        words == "index" and is_id
    ):
        return takes_turns or tells_apart or (is_id and fewest > 1)
    if role == "variant":
        is_sorted_by_it = words.startswith("metric") or (_WORKLOAD.fullmatch(words) and fewest > 2)
        return takes_turns or tells_apart or bool(is_sorted_by_it)
    return tells_apart and takes_turns and (words == "seed" or _may_be_a_key(name, texts))


def _alternates(texts: Sequence[str]) -> bool:
    turns = Counter(text for text, _ in groupby(texts))
    return sum(times > 1 for times in turns.values()) >= max(2, len(turns) / 2)


def _may_be_a_key(name: str, texts: Sequence[str]) -> bool:
    is_taken = _REMARK.fullmatch(plain(name)) or role_of(name) in ("number", "date", "machine")
    return not is_taken and not numbers_in(texts[:50])


def check_unsplit(columns: Columns, metrics: Mapping[str, Series]) -> None:
    """Rows that alternate between two things would be judged against each other."""
    for name, texts in columns.items():
        if name in metrics or not _may_be_a_key(name, texts) or not _alternates(texts):
            continue
        for metric, series in metrics.items():
            groups: dict[str, list[float]] = {}
            for text, value in zip(texts[:-1], series.values[:-1], strict=True):
                groups.setdefault(text, []).extend([value] if value is not None else [])
            ranked = sorted((each for each in groups.values() if len(each) > 1), key=median)
            if any(max(a) + abs(max(a)) / 10 < min(b) for a, b in pairwise(ranked)):
                raise ErrorAt(
                    f"column '{name}': '{metric}' differs with it, so it may split the rows into "
                    f"series. If so, give --by {shlex.quote(name)}, else --by none."
                )


def check_one_card(columns: Columns, dates: Sequence[datetime | None]) -> None:
    """nvidia-smi writes a row for each card, moments apart, and then waits for its next round."""
    if not any(map(_NVIDIA_SMI.match, columns)):
        return
    gaps = [b - a for a, b in pairwise(filter(None, dates[-200:]))]
    rounds = "".join("|" if 4 * gap > max(gaps) else "." for gap in gaps)
    whole = rounds.split("|")[1:]
    if whole[1:] and whole[0] and len(set(whole)) == 1:
        raise UsageError(
            f"its rows come {len(whole[0]) + 1} at a time, as for several cards, and no column "
            "tells them apart. Add `index` to --query-gpu, or give --by none if it is one card."
        )
