"""Keeps credentials out of what is stored and shown."""

from __future__ import annotations

import os
import re
from functools import lru_cache

HIDDEN = "<hidden>"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = {"apikey", "auth", "authorization", "bearer", "cookie", "cookies", "credential", "credentials", "creds"}
_SECRET |= {"dsn", "key", "keys", "pass", "passphrase", "passwd", "password", "passwords", "pwd", "secret", "secrets"}
_SECRET |= {"signature", "token"}
# A word that makes "token" or "key" a matter of text processing: pad_token, text_key.
_HARMLESS = {"bos", "cls", "column", "eos", "label", "mask", "pad", "sep", "sort", "special", "text", "unk"}
_FORMS = re.compile(
    r"""\b(?:sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z]|gsk|r8|pypi|npm)[-_](?=[\w-]*[A-Z\d]|[a-z]{20})[\w-]{12,}
    | \bsk-[\w-]{8,} | \b(?:AKIA|ASIA)[A-Z\d]{12,} | \bAIza[\w-]{20,} | \beyJ[\w-]{8,}\.[\w.-]{8,}
    | (?<=[Bb]earer\ )[\w.~+/=-]{6,} | (?<=Basic\ )[\w+/=]{12,}
    | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[A-Z ]*-----|$)
    | \b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{32,}\b""",
    re.VERBOSE,
)
_IN_URL = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
_QUOTED = re.compile(
    r"""\b(\w[\w-]{0,60})(["']?\]?\s*(?::[\w |.\[\]]+=|==?|:|(?<=["']),)\s*[(\[]?[bfr]?)("+|'+)(.+?)\3"""
)
_BARE = re.compile(r"(?<=[?&;\s\"'])(\w{1,60})=(?!<)([^\s&;,\"'()\[\]{}]+)(?![\w(\[])")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a name suggests a credential, by whole words: `HF_TOKEN` does, `tokenizer_name` does not."""
    words = {word.lower() for word in _WORDS.findall(name)}
    return bool(words & (_SECRET - {"key", "keys", "token"} if words & _HARMLESS else _SECRET))


def redact(text: str) -> str:
    """`text` with whatever looks like a credential hidden."""
    for name in os.environ:
        if is_secret_name(name) and name != "PWD" and len(value := os.environ[name]) >= 6:
            text = text.replace(value, HIDDEN)
    return redact_forms(text, bare=True)


def redact_forms(text: str, *, bare: bool) -> str:
    """Hide by form and by a name nearby. `bare` also takes `name=value` without quotes, which in code is no literal."""
    text = _IN_URL.sub(rf"\1{HIDDEN}", _FORMS.sub(HIDDEN, text))
    text = _QUOTED.sub(_hide_quoted, text)
    return _BARE.sub(lambda found: _hide_bare(found, bare), text)


def _hide_quoted(found: re.Match[str]) -> str:
    name, between, quote, value = found.groups()
    return f"{name}{between}{quote}{HIDDEN if is_secret_name(name) else _QUOTED.sub(_hide_quoted, value)}{quote}"


def _hide_bare(found: re.Match[str], anywhere: bool) -> str:
    in_url = found.string[found.start() - 1] in "?&;"
    return f"{found[1]}={HIDDEN}" if (anywhere or in_url) and is_secret_name(found[1]) else found[0]
