"""Telling secrets from ordinary settings, by their names and inside text."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Mapping

HIDDEN = "(hidden)"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|connectionstring|conn(ection)?str$|authorization|cookie"
    r"|(api|access|account|private|sas|master|signing|encryption|subscription|license|ssh|app|client)key"
)
_LAST_WORDS = {"pwd", "pw", "auth", "oauth", "creds", "bearer", "jwt", "sas", "dsn", "webhook", "pat", "sig"}
# A last word that makes the setting say something about a secret, and not be it.
_ABOUT = {"path", "file", "dir", "name", "type", "env", "var", "len", "length", "size", "mode", "method", "provider"}
# Most settings called `..._token` are a tokenizer's. Most called `..._key` name a column or a metric.
_TOKENIZERS = {
    *("eos", "bos", "pad", "padding", "unk", "unknown", "sep", "cls", "mask", "eot", "eod", "eoi", "boi", "sos", "oov"),
    *("special", "start", "end", "stop", "begin", "blank", "delimiter", "separator", "prefix", "suffix", "middle"),
    *("image", "img", "video", "audio", "vision", "text", "class", "placeholder", "initializer", "modifier", "think"),
    *("per", "first", "last", "next", "new", "added", "extra", "max", "min", "num", "n", "total", "lang", "newline"),
    *("eop", "sop", "query", "doc", "document", "instance", "target", "answer", "trigger", "word"),
}
_SERVICES = {
    *("wandb", "hf", "huggingface", "hub", "aws", "s", "gcs", "gcp", "azure", "google", "comet", "neptune", "mlflow"),
    *("openai", "anthropic", "gemini", "groq", "mistral", "cohere", "together", "openrouter", "ngc", "clearml"),
    *("github", "gitlab", "slack", "kaggle", "storage", "service", "shared", "auth", "session", "api", "access"),
    *("refresh", "bearer", "minio", "db", "database", "pg", "postgres", "mysql", "mongo", "redis", "smtp", "mail"),
    *("ftp", "sftp", "ssh", "user", "admin", "root", "proxy"),
}
# A last word that only says which of several secrets this is, or in which form.
_WHICH = {"read", "write", "ro", "rw", "value", "str", "string", "header", "prod", "dev", "backup"}
_GENERIC = ("key", "keys", "tokens")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]*[A-Za-z0-9]{20}[\w=-]*")
_USER_AND_PASSWORD = re.compile(
    r"(?<=:/)(?P<user>/?[^\s/:]*:)(?!\d+[/?])\S+(?=@)|(?<=://)[^\s/:@]{16,}(?=@)"  # A Path drops one slash.
)
_LOGIN = re.compile(r"((?<!\S)(?:-u|--user)[ =]['\"]?[^\s:]+:)(?!\d+(?!\S))[^\s'\"]+|((?<!\S)[^\s:]+:)\S+(?=@tcp\()")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(["']?\s*[=:]\s*)(?!//)""")
_FLAG = re.compile(r"(?<![\w-])--?([\w.-]{1,80})(\s+)(?!-)")
_VALUE = re.compile(r"""(?:(?:Bearer|Basic|Token) +)?(?:"[^"]*"|'[^']*'|[^\s&;,'")}\]]+)""")
_IN_A_QUERY = re.compile(r"(?<=[?&])((?:key|code|[\w-]*signature)=)[^\s&#]+", re.IGNORECASE)
_BY_ITS_LOOK = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-)[\w-]{20,}|(?<=\bBearer )\S+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*|(?<=hooks\.slack\.com/services/)\S+|(?<=/api/webhooks/)\S+"
)

_LONG_WORD = re.compile(r"[\w=-]{20,}")
_AWS_SECRET = re.compile(r"(?<![\w/+.-])(?=(?:[a-z0-9/+]*[A-Z]){8})[A-Za-z0-9+][A-Za-z0-9/+]{39}(?![\w/+-])")
_SHORTEST_KNOWN, _MOST_SCRUBBED = 6, 2000
_known: set[str] = set()


def is_secret(name: str, text: str = "") -> bool:
    """Whether a setting called `name` is a secret, or a container of them. `text` is its value, if that is text."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _ABOUT or "tokenizer" in words[-1:]:
        return False
    if _ALWAYS.search("".join(words)):
        return True
    if len(words) > 1 and words[-1] in _WHICH:
        words.pop()
    *before, last = words
    if last in _LAST_WORDS or words[-2:] == ["webhook", "url"]:
        return True
    if last == "tokens" or (last.rstrip("s") == "key" and before) or last == "pass":
        return (
            not _SERVICES.isdisjoint(before) or words == ["pass"] or (len(text) < 200 and bool(_RANDOM.fullmatch(text)))
        )
    if last.endswith("token"):
        is_markup = text[:1] + text[-1:] in ("<>", "[]")
        return not (is_markup or _TOKENIZERS.intersection([*before, last.removesuffix("token")]) - {""}) or (
            not _SERVICES.isdisjoint(before)
        )
    return False


def is_secret_within(parent: str, name: str) -> bool:
    """Whether the two names make a secret's only together, as in `wandb: {key: ...}` and `tokens: {hf: ...}`."""
    return (name.lower() in _GENERIC and is_secret(f"{parent}_{name}")) or (
        parent.lower() in _GENERIC and is_secret(f"{name}_{parent}")
    )


def without_secrets(text: str) -> str:
    """`text` less the passwords and signatures in its URLs, and the values of its `name=value` and `--name value`."""
    text = _LOGIN.sub(lambda m: (m[1] or m[2]) + HIDDEN, text)
    if ":/" in text:
        text = _IN_A_QUERY.sub(rf"\1{HIDDEN}", _USER_AND_PASSWORD.sub(lambda m: (m["user"] or "") + HIDDEN, text))
    for pattern in (_ASSIGNMENT, _FLAG):
        for named in reversed(list(pattern.finditer(text))):
            value = _VALUE.match(text, named.end())
            if value and not text.startswith(HIDDEN, named.end()) and is_secret(named[1], value[0].strip("'\"")):
                text = text[: named.end()] + HIDDEN + text[value.end() :]
    return _BY_ITS_LOOK.sub(HIDDEN, text)


def remember(name: str, value: object) -> None:
    """If the setting `name` is a secret, have `scrubbed` hide `value` wherever it turns up in this process."""
    if isinstance(value, Mapping):
        for inner, each in value.items():
            remember(str(inner), each)
    elif isinstance(value, str):
        found = [value] if is_secret(name, value) else []
        if ":/" in value:
            found += [each[0].removeprefix(each["user"] or "") for each in _USER_AND_PASSWORD.finditer(value)]
        _known.update(each for each in found if len(each) >= _SHORTEST_KNOWN)


def scrubbed(text: str) -> str:
    """For text that may quote anything, as an error's does. It errs on the side of hiding."""
    for name, value in [*os.environ.items(), *itertools.pairwise(sys.argv)]:
        is_name = (name.isidentifier() or name.startswith("-")) and name != "PWD"  # That is the working directory.
        remember(name if is_name else "", value)
    for name, _, value in (each.partition("=") for each in sys.argv):
        remember(name, value)
    for secret in sorted(_known.copy(), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = _AWS_SECRET.sub(HIDDEN, without_secrets(text[:_MOST_SCRUBBED]))
    return _LONG_WORD.sub(lambda word: HIDDEN if _RANDOM.fullmatch(word[0]) else word[0], text)
