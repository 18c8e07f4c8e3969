"""What a column's name says: whether it is a figure, and which way that points."""

import re
from typing import Literal

from rlperf_core.exchange.tables import cells
from rlperf_core.records import names

LOWER_IS_BETTER = " (lower is better)"  # Ends such a header in our CSV exports.
LOWER_KEY = "lower_is_better"  # Lists them in the metadata of our Parquet exports.

Role = Literal[
    "machine", "card", "variant", "date", "number", "counter", "clock", "label", "spread"
]
Direction = Literal["higher", "lower", "unknown"]

# Each is matched against the whole of `plain(heading)`. The first that fits wins.
_ROLES: dict[Role, str] = {
    "machine": r"(machine|host|node|server)( ?(name|id))?",
    "card": r"(gpu|device|card|cuda device)( ?(id|index|idx|number|no|uuid|name))?|rank|uuid"
    r"|(pci )?bus id|serial",
    "date": r"((start|run|build|commit|test|created?|creation|log|end|finish) ?)?"
    r"(date ?(time)?|time ?stamp|time)( utc)?|(started|created|finished|updated)( at| on)?"
    r"|day|when|ts|datum|fecha|unix( time)?|month"
    r"|(?!driver|release|bios)(\w+ )+(date|timestamp)|timestamp \w+|(last )?(update|modified) time",
    "number": r"(run|build|job|pipeline|trial|attempt|round)( ?(id|n[or]|number|index))?"
    r"|n[or]|week",
    "counter": r"((global|total|env|train|training|num|n) )?"
    r"((time ?)?steps?|it|itr|iter(ation)?s?|epochs?|episodes?|updates?|frames|generations?"
    r"|env ?interacts)( total)?",
    "clock": r"(time )?elapsed( time)?|(wall|relative|total|run) ?time"
    r"|time (total|since \w+)( s)?|t",
    "variant": r"metric( name)?|measure(ment)?|quantity|key|tag|variable|benchmark|test|case|env"
    r"|environment|task|scene|workload|model|algo(rithm)?|engine|precision|dtype|command"
    r"|(batch|buffer|message) ?size|batch|name"
    r"|(num |n )?(envs|workers|threads|gpus|procs|processes)",
    "label": r"|unnamed.*|(run|build|job|row|commit|test) ?(id|n[or]|number|name|index)?|id|idx"
    r"|index|label|name|seed|sha|profile|reason|verdict|status|result|notes?|comments?|driver"
    r"|cuda|kernel|(.* )?version|pid|year|units?|lr|learning rate|param(eter)?s? .*",
    "spread": r"(.* )?(std|std ?dev|std ?err|sd|sem|(?<!explained )variance|ci|iqr|error bar)",
}
_BAD = re.compile(
    r"\b(loss(es)?|errors?|err|ecc|xids?|fail(ure)?s?|failed|retries|replays|dropped|crashes"
    r"|faults?|miss(es)?|drop|crash|temp|temperature|perplexity|ppl|r?mse|mae|wer|cost|overhead|regret|stalls?|throttl\w+)\b"
)
_RATE = re.compile(
    r"(/|\bper) ?(s|sec|second|min|minute|h|hour)\b|\b([fstqri]ps|iops|[mg]bps|[gt]?flops?)\b"
    r"|\b([kmgt]i?b|tok(en)?s|steps|samples|frames|images|it|ops|req) s\b"
)
_SPEED = re.compile(
    r"\b(throughput|bandwidth|(alg|bus)?bw|speed|[hm]fu|(step|frame|token|iter|iteration) rate)\b"
)
_PER_WALL_TIME = re.compile(r"(/|\bper) (wall|real)|\btime ratio\b")
_GOOD = re.compile(
    r"\b(rate|throughput|bandwidth|(alg|bus)?bw|speed(up)?|scores?|returns?|rewards?|rew|acc"
    r"|accuracy|success|wins?|elo|f1|auc|recall|efficiency|[mg]hz|clocks?|h2d|d2h|[hm]fu)\b"
)


def plain(heading: str) -> str:
    """Lower-case words, without a unit in brackets or a logger's prefix such as `time/`."""
    bare = re.sub(r"[(\[][^()\[\]]*[)\]]", " ", heading)
    return " ".join(
        word
        for word in cells.words(re.sub(r"^\w+/(?=\w{3})(?!sec|min|hour)", "", bare))
        if word != "/"
    )


def role_of(heading: str) -> Role | None:
    name = plain(heading)
    role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), None)
    if role in ("date", "clock", "spread"):
        return role
    is_per_step = re.match(r"(?i)(time|[mnu]?s|sec\w*) ?/ ?\w*[^\Ws]$", heading)
    return None if is_per_step or unit_in(heading) else role


def unit_in(heading: str) -> str:
    heading = heading.removesuffix(LOWER_IS_BETTER)
    bracketed = re.findall(r"[(\[]([^()\[\]]+)[)\]]", heading)
    rate = re.search(r"[^\s(\[_]+/s\b", heading)
    if rate and cells.names_a_time(rate[0]):  # As physicists write a time in seconds.
        return "s"
    return rate[0] if rate else cells.time_unit_in(heading) or (bracketed[-1] if bracketed else "")


def is_rate(heading: str, unit: str) -> bool:
    return bool(_RATE.search(" ".join(cells.words(f"{heading} {unit}"))))


def is_speed(heading: str, unit: str) -> bool:
    words = " ".join(cells.words(heading))
    return is_rate(heading, unit) or bool(_SPEED.search(words) or _PER_WALL_TIME.search(words))


def is_time(heading: str, unit: str) -> bool:
    if _PER_WALL_TIME.search(" ".join(cells.words(heading))):
        return False
    # A logger's prefix does not make `timers/learn_throughput` a time.
    is_a_speed = is_rate(heading, unit) or _SPEED.fullmatch(plain(heading).rpartition(" ")[2])
    named = cells.names_a_time(heading) and not is_a_speed
    return cells.is_time_unit(unit) or named


def direction_of(heading: str, unit: str = "") -> Direction:
    words = " ".join(cells.words(f"{heading} {unit}"))
    if "higher is better" in words:
        return "higher"
    if (
        "lower is better" in words
        or is_time(heading, unit)
        or _BAD.search(words)
        or "°" in heading + unit
    ):
        return "lower"
    alias = names.unit_of(heading) or names.for_heading("_".join(plain(heading).split()))
    is_ours: object = alias or re.match(r"(gpu\d+|links|mujoco|atari|rl|custom)\.\w", heading)
    is_ours = is_ours or _PER_WALL_TIME.search(words)
    return "higher" if is_ours or _RATE.search(words) or _GOOD.search(words) else "unknown"
