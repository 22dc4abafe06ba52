"""Hides credentials in values, error messages and source code. They are known by name, by form, or as copies."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from traceback import walk_tb
from types import FunctionType, ModuleType
from typing import Any

from dscache.object_search import Named, search

HIDDEN = "<hidden>"
SHORTEST = 6  # Hiding every copy of a shorter text would hide ordinary words.
_MOST_ITEMS = 100  # A larger container holds data, not settings.
_DEEPEST, _MOST_VISITED = 3, 500  # For each variable, since this runs before every hit.
_MOST_FRAMES = 30
_ERROR_CHARACTERS = 2000
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"auth|authorization|bearer|cookies?|credentials?|creds|dsn|pass|passphrase|pwd|signature"
    r"|.*(?:passwd|passwords?|secrets?)|(?P<vague>.*(?:keys?|token))"
)
# A word that makes the "token" or "key" beside it a matter of text processing: pad_token, text_key.
_HARMLESS = {"bos", "cls", "column", "eos", "error", "label", "mask", "pad", "sep", "sort", "special", "text", "unk"}
# And those that make it a credential for certain, even in the plural: HF_TOKENS, but not max_tokens.
_CERTAIN = re.compile(r"(access|api|bot|gh|github|gitlab|hf|hub|oauth|private|refresh|session|slack)_?(key|token)s?\b")
_RANDOM = re.compile(r"(?<![\w/.-])(?=[\w-]{0,80}[a-z])(?=[\w-]{0,80}[A-Z])(?=[\w-]{0,80}\d[A-Za-z])[\w-]{10,}")
_FORMS = re.compile(
    r"""\b(?:sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z]|gsk|r8|pypi|npm)[-_](?=[\w-]*[A-Z\d]|[a-z]{20})[\w-]{12,}
    | \bsk-[\w-]{8,} | \b(?:AKIA|ASIA)[A-Z\d]{12,} | \bAIza[\w-]{20,} | \beyJ[\w-]{8,}\.[\w.-]{8,}
    | (?<=[Bb]earer\ )[\w.~+/=-]{6,} | (?<=Basic\ )[\w+/=]{12,}
    | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[A-Z ]*-----|$)
    | \b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{32,}\b""",
    re.VERBOSE,
)
_IN_URL = re.compile(r"(://(?:[^\s/:@]*:)?)[^\s/]+(?=@)")
_SPACED = re.compile(
    r"""(?i)((?:password|passwd|secret|api[_ -]?key)(?::| =) |--[\w-]*(?:password|secret|key|token) )[^\s\\"'{}]+"""
)
_QUOTED = re.compile(
    r"""\b(\w[\w-]{0,60})(["']?\]?\s*(?::[\w |.\[\]]+=|==?|:|(?<=["']),)\s*[(\[]?[bfr]?)("+|'+)(.+?)\3"""
)
_BARE = re.compile(r"(?<=[?&;#\s\"'-])(\w{1,60})=(?!<)([^\s&;,\"'()\[\]{}]+)(?![\w(\[])")
_SETTING = re.compile(r"""(?m)^([ \t-]*(?:export )?["']?([\w.-]{1,60})["']?[ \t]*[:=][ \t]*)\S.*""")
_SECRET_FILE = re.compile(r"(?i)(^|[._])(env|netrc|pgpass|pypirc|npmrc|pem)\b|^id_")
_remembered: set[str] = set()

_PROSE = re.compile(r"""#[^\n]*|(\"\"\"|''')(?:\\.|.)*?\1|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)
_LOOK_UPS = {"get", "getenv", "pop", "setdefault"}  # Their first argument is a name, and the second a fallback.
_SIGN_INS = {"authenticate", "login"}
_COMPOUNDS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BoolOp, ast.BinOp, ast.IfExp)
Parameters = Callable[[str], list[str]]  # Those of the function or class with a name, if the same file defines it.


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a name suggests a credential, by whole words: `HF_TOKEN` does, `tokenizer_name` does not."""
    words = _words(name)
    for at, word in enumerate(words):
        beside = set(words[max(at - 1, 0) : at + 2])
        if (found := _SECRET.fullmatch(word)) and not (found["vague"] and beside & _HARMLESS):
            return True
    return bool(_CERTAIN.search("_".join(words)))


def is_certain(name: str) -> bool:
    """Whether a name can only mean a credential, as `api_key` and `password` do, but `key` and `token` do not."""
    words = _words(name)
    matches = filter(None, map(_SECRET.fullmatch, words))
    return bool(_CERTAIN.search("_".join(words))) or any(not found["vague"] for found in matches)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def secrets_in(namespaces: Iterable[Mapping[str, Any]]) -> list[str]:
    """The strings that these namespaces hold under a credential's name, also inside lists, dicts and objects."""
    found = []
    for namespace in namespaces:
        for name in [name for name in list(namespace) if type(name) is str and name != "PWD"]:
            value = namespace.get(name)
            if type(value) is str:
                found += [value] if is_secret_name(name) and len(value) >= SHORTEST else []
            elif not name.startswith("__") and type(value) not in (FunctionType, ModuleType, type):
                found += _held(name, value)
    return found


def _held(name: str, value: Any) -> Iterator[str]:
    """Yield the credentials inside one variable's value."""
    for label, text in search([(name, value)], _parts_of, most=_MOST_VISITED, deepest=_DEEPEST):
        is_candidate = type(text) is str and len(text) >= SHORTEST and is_secret_name(label)
        if is_candidate and (is_certain(label) or _RANDOM.fullmatch(text)):
            yield text


def _parts_of(name: str, value: Any) -> list[Named]:
    """The items, entries or attributes of a small value, each with the name that it goes by."""
    if type(value) in (list, tuple, set, frozenset):
        return [(name, item) for item in list(islice(value, _MOST_ITEMS))] if is_secret_name(name) else []
    if not 0 < len(entries := _entries(value)) <= _MOST_ITEMS:
        return []
    names_all = type(value) is dict and is_secret_name(name)  # As in `API_KEYS = {"main": ...}`.
    return [(name if names_all else key, item) for key, item in list(entries.items()) if type(key) is str]


def _entries(value: Any) -> dict[Any, Any]:
    """A dict itself, or an object's attributes. None of the object's code runs."""
    cls = type(value)
    if cls is dict:
        return value  # type: ignore[no-any-return]
    if not cls.__dictoffset__ or issubclass(cls, ModuleType | type):
        return {}
    try:
        entries = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return entries if type(entries) is dict else {}


def remember(secret: object) -> None:
    """Hide a credential in every error message of this process from now on."""
    if type(secret) is str and len(secret) >= SHORTEST:
        _remembered.add(secret)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` with whatever looks like a credential hidden."""
    for secret in sorted({*secrets_in([os.environ]), *secrets}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return hide_in_prose(hide_forms(text))


def redact_file(name: str, text: str, secrets: Iterable[str] = ()) -> str:
    """A file's text with its credentials hidden, or all of it if the file's name suggests one."""
    if is_secret_name(name := os.path.basename(name)) or _SECRET_FILE.search(name):
        return HIDDEN
    text = _SETTING.sub(lambda found: found[1] + HIDDEN if is_secret_name(found[2]) else found[0], text)
    return hide_random_words(redact(f" {text}", [*_remembered, *secrets])[1:], text)


def hide_forms(text: str) -> str:
    """Hide what has a credential's form, or stands in quotes after a credential's name. This is safe in code too."""
    text = _IN_URL.sub(rf"\1{HIDDEN}", _FORMS.sub(HIDDEN, text))
    return _QUOTED.sub(_hide_quoted, text)


def hide_in_prose(text: str) -> str:
    """Hide the word after `password=` or `password: `. This is not for code, where that word is a variable."""
    return _SPACED.sub(rf"\1{HIDDEN}", _BARE.sub(_hide_bare, text))


def hide_random_words(text: str, context: str) -> str:
    """Hide each jumble of letters and digits in `text`, if `context` mentions a credential."""
    is_spoken_of = _RANDOM.search(text) and any(map(is_secret_name, re.findall(r"\w{1,60}", context)))
    return _RANDOM.sub(HIDDEN, text) if is_spoken_of else text


def _hide_quoted(found: re.Match[str]) -> str:
    name, between, quote, value = found.groups()
    return f"{name}{between}{quote}{HIDDEN if is_secret_name(name) else _QUOTED.sub(_hide_quoted, value)}{quote}"


def _hide_bare(found: re.Match[str]) -> str:
    return f"{found[1]}={HIDDEN}" if is_secret_name(found[1]) else found[0]


def error_text(error: BaseException) -> str:
    """An error's type and message, without the credentials that were in reach where it was raised."""
    message = str(error)[: 4 * _ERROR_CHARACTERS]  # More than is kept, so that no credential is cut in two.
    message = redact(message, [*_remembered, *_at_hand(error)])
    return f"{type(error).__name__}: {hide_random_words(message, message)}".removesuffix(": ")[:_ERROR_CHARACTERS]


def _at_hand(error: BaseException) -> Iterator[str]:
    """Yield the credentials in the variables of the frames that an error passed through."""
    for frame, _ in islice(walk_tb(error.__traceback__), _MOST_FRAMES):
        if not str(frame.f_globals.get("__name__")).startswith("dscache."):
            named = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            for name, value in (*named.items(), *list(frame.f_locals.items())):
                yield from _held(str(name), value)


def redact_source(text: str, tree: ast.AST, parameters: Parameters) -> str:
    """A function's source with the credentials in it hidden. It stays valid Python."""
    for node in ast.walk(tree):
        for name, value in _namings(node, parameters):
            for literal in _literals(value, is_certain(name)) if is_secret_name(name) else ():
                text = re.sub(rf"""(?<=["']){re.escape(literal)}(?=["'])""", HIDDEN, text)
    return _PROSE.sub(_hide_in_prose, hide_forms(text))


def _hide_in_prose(found: re.Match[str]) -> str:
    """Hide the credentials in one string literal or comment. A credential's name on its line counts as context."""
    line_start = found.string.rfind("\n", 0, found.start()) + 1
    context = found.string[max(line_start, found.start() - 200) : found.end()]
    return hide_random_words(hide_in_prose(found[0]), context)


def _namings(node: ast.AST, parameters: Parameters) -> Iterator[tuple[str, Any]]:
    """Yield each expression that a node gives a name to, as an assignment or an argument does, with that name."""
    if isinstance(node, ast.Dict):
        yield from ((str(getattr(key, "value", "")), value) for key, value in zip(node.keys, node.values))
    elif isinstance(node, ast.Assign):
        yield from ((ast.unparse(target), node.value) for target in node.targets)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
        yield ast.unparse(node.target), node.value
    elif isinstance(node, ast.keyword):
        yield node.arg or "", node.value
    elif isinstance(node, ast.arguments):
        ordered = [*node.posonlyargs, *node.args]
        pairs = (*zip(reversed(ordered), reversed(node.defaults)), *zip(node.kwonlyargs, node.kw_defaults))
        yield from ((argument.arg, default) for argument, default in pairs)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield from ((node.name, inner.value) for inner in ast.walk(node) if isinstance(inner, ast.Return))
    elif isinstance(node, ast.Call):
        yield from zip(parameters(called := _called(node)), node.args)
        if is_certain(called) or called in _SIGN_INS:  # As in `HTTPBasicAuth(...)` and `set_api_key(...)`.
            yield from (("credential", argument) for argument in node.args)


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _literals(node: Any, through_calls: bool) -> Iterator[str]:
    """Yield the string constants that an expression's value may be or hold, apart from short ones."""
    parts: list[Any] = []
    if isinstance(node, ast.Constant) and type(node.value) is str and len(node.value) >= SHORTEST:
        yield node.value
    elif isinstance(node, _COMPOUNDS):
        parts = list(ast.iter_child_nodes(node))
    elif isinstance(node, ast.Call) and _called(node) in _LOOK_UPS:
        parts = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.Call) and through_calls:
        parts = [*node.args, getattr(node.func, "value", None)]
    for part in parts:
        yield from _literals(part, through_calls)
