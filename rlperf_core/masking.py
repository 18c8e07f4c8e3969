"""Finding secrets in text: by the name that they are given under, and by their own shape."""

import re
from collections.abc import Iterator
from functools import lru_cache

_ALWAYS = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|authorization|authstring|signature|cookie"
    r"|webhook|(api|access|private|account|license|licence|session|auth)(key|token)|connectionstring"
)
_AS_LAST_WORD = {"key", "pass", "pw", "pwd", "auth", "sig", "pat", "dsn", "jwt", "bearer", "creds"}
# Training code is full of keys, tokens and passes that open nothing.
_HARMLESS_BEFORE = re.compile(
    r"(obs|observation|action|reward|done|value|state|metric|loss|score|sort|group|index|column"
    r"|primary|cache|data|text|label|image|input|output|in|out|p?rng|public|pub|task|forward"
    r"|backward|eos|bos|pad|unk|sep|cls|mask|stop|start|end|next|first|last|per|max|min|num|n|no)s?"
)
_HARMLESS_LAST = re.compile(
    r"file|path|dir|env|var|name|type|len|length|size|dim|count|limit|budget|rate|error|stdin"
    r"|accuracy|loss|time|timeout|enabled|required|ids"
)
_NO_VALUE = re.compile(r"(?i:none|null|true|false|yes|no|on|off)\W*|\$\{?[A-Z_]+\}?|--.*|[\W_]*")
_NUMBER = re.compile(r"[-+]?(\d{1,7}(\.\d+)?|\.\d+)(e[-+]?\d+)?[%,;)\]}]*")
_SHORTEST = 8

_NAMED = re.compile(
    r"""(?<![\w.-])(?P<dashes>--?)?(?P<name>[A-Za-z_][\w.-]{0,80}+)"""
    r"""(?:\\?["']?\]?[ \t]*(?P<sign>=>|:=|[=:|│])[ \t]*|(?:\\?["'],)?[ \t]+(?:is:? )?)"""
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|digest) +")
_QUOTED = re.compile(r"""b?(?:\\"(.*?)(?:\\"|$)|"((?:\\.|[^"\n])*)|'((?:\\.|[^'\n])*))""", re.M)
_WORD, _IN_QUERY = re.compile(r"""[^\s"']+"""), re.compile(r"""[^\s"'&]+""")
_REST_OF_LINE = re.compile(r"""[^\r\n"']*[^\s"']""")
_SHAPES = re.compile(
    # A URL's login. Its password may hold a slash, but a port and a path are no password.
    r"""(?<=://)([^\s/:@"']*:(?!\d+[/?#])[^\s"]{0,400}?|[^/\s"]+?)@(?=[^\s/@"]*(?:[/\s"]|$))"""
    r"|(?<![\w-])(?:-u|--user|--proxy-user)[ =]['\"]?[\w.@-]+:(?!\d+\b|/)([^\s'\"]+)"
    r"|\b[Bb]earer +([\w.~+/=-]{8,})"
    r"|(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:(.+?))(?=-----END|\Z)"
    r"|(?<![\w-])((?:hf|gh[pousr]|pn[ub])_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,}"
    r"|(?:sk|glpat|xox[abprs])-[\w-]{20,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)


@lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    words = _words(name)
    if not words or name in ("PWD", "OLDPWD") or _HARMLESS_LAST.fullmatch(words[-1]):
        return False
    if _ALWAYS.search("".join(words)):
        return True
    return any(
        (word.endswith("token") or (word in _AS_LAST_WORD and at == len(words) - 1))
        and not (at and _HARMLESS_BEFORE.fullmatch(words[at - 1]))
        for at, word in enumerate(words)
    ) or bool(re.fullmatch(r"[a-z]+(?<!mon|hot|tur|don|hoc|joc)key", words[-1]))


def is_secret(name: str, value: str) -> bool:
    """`--max-token 512` is a number, and `KEY=VALUE` a way of speaking."""
    if not is_secret_name(name) or _NO_VALUE.fullmatch(value):
        return False
    if _ALWAYS.search("".join(words := _words(name))):
        return True
    is_vague = words in (("key",), ("pass",), ("sig",)) and not name.startswith("-")
    if is_vague and words != ("key",):
        return looks_random(value)
    return not _NUMBER.fullmatch(value) and not (is_vague and len(value) < _SHORTEST)


def looks_random(value: str) -> bool:
    """Rather than like a word of a sentence."""
    mixed = re.search(r"[A-Za-z]\d|\d[A-Za-z]|[A-Z]{2}[a-z]{2}|[a-z][A-Z]", value)
    return len(value) >= _SHORTEST - 1 and bool(mixed) and not value.startswith(("/", "./"))


def _value_after(text: str, named: re.Match[str]) -> tuple[int, int] | None:
    at = named.end()
    if quoted := _QUOTED.match(text, at):
        return quoted.span(quoted.lastindex or 0)
    before = text[max(0, named.start() - 1) : named.start()]
    if scheme := _SCHEME.match(text, at):
        found = _WORD.match(text, scheme.end())
    elif before in ("?", "&"):
        found = _IN_QUERY.match(text, at)
    elif named["sign"] == ":" and re.search(r"(?i)pass(word|phrase)|cookie", named["name"]):
        found = _REST_OF_LINE.match(text, at)
    else:
        found = _WORD.match(text, at)
    return found.span() if found else None


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the secrets are. They may overlap."""
    for shape in _SHAPES.finditer(text):
        yield shape.span(shape.lastindex or 0)
    for named in _NAMED.finditer(text):
        name, is_login = (named["dashes"] or "") + named["name"], named["name"] == "login"
        if (is_login or is_secret_name(name)) and (span := _value_after(text, named)):
            value, is_given = text[slice(*span)], named["dashes"] or named["sign"]
            if is_secret(name, value) if is_given else looks_random(value):
                yield span
