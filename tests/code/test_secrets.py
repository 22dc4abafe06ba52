import ast
import json
import textwrap

import pytest
from support import last, numbers

from dscache import cached_map
from dscache.code.source import source_of
from dscache.display.secrets import error_text, is_secret_name, secrets_in

JUMBLED, WORDY = "Zq7v" + "Lm2x" + "Pt9w", "correct" + "horse"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("HF_TOKENS", True), ("apiKeys", True), ("db_password", True), ("max_tokens", False), ("pad_token", False)],
)
def test_a_name_suggests_a_credential_by_its_words(name, expected):
    assert is_secret_name(name) is expected


@pytest.mark.parametrize(
    "line",
    [
        'token = os.environ.get("OAI", "WORDY")',
        'api_key = SecretStr("WORDY").strip()',
        'def get_api_key(): return "WORDY"',
        'def ask(text, *, password: Optional[\n str] = (\n"WORDY")): pass',
        'Client("WORDY", 3)',
        'auth = HTTPBasicAuth("bob", "WORDY")',
        'login("WORDY")',
        'connect("host=db user=bob password=WORDY")',
        'print(f"password: {row}", "password: WORDY")',
        "row  # password: WORDY",
        "row  # api_key = WORDY",
        "row  # the old key was JUMBLED",
        'api_key = os.environ["KEY"]  # JUMBLED',
    ],
)
def test_a_credential_in_source_is_hidden_and_the_code_stays_valid(code, line):
    body = textwrap.indent(line.replace("WORDY", WORDY).replace("JUMBLED", JUMBLED), "    ")
    module = code.load(f"class Client:\n    def __init__(self, api_key, size): pass\ndef step(row):\n{body}\n    pass")
    text = source_of(module.step.__code__).text
    assert ("<hidden>" in text, WORDY in text, JUMBLED in text) == (True, False, False)
    ast.parse(text)


@pytest.mark.loads_torch
def test_ordinary_source_is_left_as_it_is(code):
    text = """def step(row, max_tokens=5):
    # The key is the column, as in Qwen2.5-7B-Instruct.
    key = row.get("sentence").replace("before", "afterwards")
    return sorted(row, key=len), "sentence-transformers/all-MiniLM-L6-v2", key"""
    assert source_of(code.load(text).step.__code__).text == text


class Client:
    def __init__(self, api_key):
        self.api_key = api_key


@pytest.mark.parametrize(
    "namespace",
    [
        {"HF_TOKENS": [WORDY]},
        {"CONFIG": {"db": {"password": WORDY}}},
        {"client": Client(WORDY)},
        {"API_KEYS": {"a": WORDY}},
    ],
)
def test_credentials_are_found_inside_variables(namespace):
    assert secrets_in([namespace, {"keys": ["sentence"], "names": [WORDY + "!"]}]) == [WORDY]


@pytest.mark.parametrize("given", [{"api_key": WORDY}, {"client": Client(WORDY)}])
def test_a_credential_that_an_error_repeats_is_neither_stored_nor_shown(cache, given):
    def ask(row, api_key=None, client=None):
        if row["n"]:
            raise PermissionError(f"{api_key or client.api_key} was refused")
        return {"answer": 1}

    cached_map(numbers(2), ask, fn_kwargs=given, on_error="skip")
    assert "PermissionError: <hidden> was refused" in str(last())
    assert not [path for path in cache.rglob("*") if path.is_file() and WORDY.encode() in path.read_bytes()]


def test_an_error_hides_a_jumble_that_it_calls_a_key_but_not_an_ordinary_key():
    assert error_text(PermissionError(f"Incorrect API key provided: {JUMBLED}")).endswith("provided: <hidden>")
    key = "sentence"
    with pytest.raises(KeyError) as raised:
        json.loads("{}")[key]
    assert error_text(raised.value) == "KeyError: 'sentence'"
