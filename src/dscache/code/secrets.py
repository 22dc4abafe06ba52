"""Keeps credentials out of what is stored and shown."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "<hidden>"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"auth|authorization|bearer|cookies?|credentials?|creds|dsn|pass|passphrase|pwd|signature"
    r"|.*(?:passwd|passwords?|secrets?)|(?P<vague>.*(?:keys?|token))"
)
# A word that makes the "token" or "key" beside it a matter of text processing: pad_token, text_key.
_HARMLESS = {"bos", "cls", "column", "eos", "error", "label", "mask", "pad", "sep", "sort", "special", "text", "unk"}
_FORMS = re.compile(
    r"""\b(?:sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z]|gsk|r8|pypi|npm)[-_](?=[\w-]*[A-Z\d]|[a-z]{20})[\w-]{12,}
    | \bsk-[\w-]{8,} | \b(?:AKIA|ASIA)[A-Z\d]{12,} | \bAIza[\w-]{20,} | \beyJ[\w-]{8,}\.[\w.-]{8,}
    | (?<=[Bb]earer\ )[\w.~+/=-]{6,} | (?<=Basic\ )[\w+/=]{12,}
    | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[A-Z ]*-----|$)
    | \b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{32,}\b""",
    re.VERBOSE,
)
_IN_URL = re.compile(r"(://(?:[^\s/:@]*:)?)[^\s/]+(?=@)")
_SPACED = re.compile(r"""(?i)((?:password|secret|api[_-]?key): |--[\w-]*(?:password|secret|key|token) )[^\s\\"']+""")
_QUOTED = re.compile(
    r"""\b(\w[\w-]{0,60})(["']?\]?\s*(?::[\w |.\[\]]+=|==?|:|(?<=["']),)\s*[(\[]?[bfr]?)("+|'+)(.+?)\3"""
)
_BARE = re.compile(r"(?<=[?&;\s\"'-])(\w{1,60})=(?!<)([^\s&;,\"'()\[\]{}]+)(?![\w(\[])")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a name suggests a credential, by whole words: `HF_TOKEN` does, `tokenizer_name` does not."""
    words = [word.lower() for word in _WORDS.findall(name)]
    return any(
        (found := _SECRET.fullmatch(word)) and not (found["vague"] and _HARMLESS & {*words[max(at - 1, 0) : at + 2]})
        for at, word in enumerate(words)
    )


def secrets_in(namespaces: Iterable[Mapping[str, Any]]) -> list[str]:
    """The values of the variables that are named like credentials. Their copies may go by any name."""
    names = ((namespace, name) for namespace in namespaces for name in list(namespace) if name != "PWD")
    values = (namespace.get(name) for namespace, name in names if type(name) is str and is_secret_name(name))
    return [value for value in values if type(value) is str and len(value) >= 6]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` with whatever looks like a credential hidden."""
    for secret in (*secrets_in([os.environ]), *secrets):
        text = text.replace(secret, HIDDEN)
    return _SPACED.sub(rf"\1{HIDDEN}", _redact_forms(text, bare=True))


def redact_source(text: str, tree: ast.AST) -> str:
    """The same for code, where a literal may stand further from the name that it is given to."""
    for node in ast.walk(tree):
        for name, value in _namings(node):
            for literal in _literals(value) if is_secret_name(name) else ():
                text = re.sub(rf"""(?<=["']){re.escape(literal)}(?=["'])""", HIDDEN, text)
    return _redact_forms(text, bare=False)


def _namings(node: ast.AST) -> list[tuple[str, Any]]:
    if isinstance(node, ast.Dict):
        return [(str(getattr(key, "value", "")), value) for key, value in zip(node.keys, node.values)]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return [(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.value)]
    return [(node.arg or "", node.value)] if isinstance(node, ast.keyword) else []


def _literals(node: Any) -> list[str]:
    """The strings that an expression's value may be or hold, apart from short ones."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict | ast.BoolOp | ast.BinOp | ast.IfExp):
        return [text for child in ast.iter_child_nodes(node) for text in _literals(child)]
    return [node.value] if isinstance(node, ast.Constant) and type(node.value) is str and len(node.value) >= 6 else []


def _redact_forms(text: str, *, bare: bool) -> str:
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


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {redact(str(error))}".removesuffix(": ")[:2000]
