import argparse
import json
import os
import sys
from unittest import mock

import pytest
from support import last, numbers

from dscache import cached_map
from dscache.observe.hooks import observe
from dscache.observe.reads import holds


@pytest.fixture(autouse=True)
def _own_variables():
    with mock.patch.dict(os.environ):
        yield


def parsed():
    parser = argparse.ArgumentParser()
    parser.add_argument("size")
    return parser.parse_args().size


def test_a_parsed_command_line_counts_but_not_the_name_of_the_program(follows, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["job.py", "1"])
    follows(
        parsed,
        lambda: monkeypatch.setattr(sys, "argv", ["job.py", "2"]),
        harmless=lambda: monkeypatch.setattr(sys, "argv", ["renamed.py", "1"]),
    )


@pytest.mark.parametrize(("read", "is_whole"), [(lambda: sys.argv[1], False), (lambda: "-q" in sys.argv, True)])
def test_only_the_arguments_that_are_read_count(monkeypatch, read, is_whole):
    monkeypatch.setattr(sys, "argv", ["job.py", "1"])
    with observe() as reads:
        read()
    sys.argv.append("-q")
    assert all(map(holds, reads)) != is_whole
    sys.argv[1:] = ["2"]
    assert not all(map(holds, reads))


def test_a_change_to_the_command_line_outlasts_the_step(monkeypatch):
    monkeypatch.setattr(sys, "argv", arguments := ["job.py"])
    cached_map(numbers(1), lambda row: {"out": sys.argv.append("-v") or json.dumps(sys.argv)})
    assert sys.argv is arguments
    assert arguments == ["job.py", "-v"]


def test_variables_that_a_test_has_mocked_count(follows):
    with mock.patch("os.environ", dict(os.environ, STAGE="test")) as variables:
        follows(lambda: os.getenv("STAGE"), lambda: variables.update(STAGE="live"))
        assert os.environ is variables


@pytest.mark.parametrize(
    "edit", [{"APP_WIDTH": "5"}, {"app_width": "5"}, {"APP_LIMITS__MOST": "5"}, {"BIRD": "a"}, None]
)
def test_pydantic_settings_count_by_their_own_variables_and_file(code, follows, edit):
    pytest.importorskip("pydantic_settings")
    module = code.load("""
        from pydantic import Field
        from pydantic_settings import BaseSettings

        class Settings(BaseSettings, env_prefix="APP_", env_nested_delimiter="__", env_file=".env"):
            width: int = 1
            limits: dict = {}
            kind: str = Field("", validation_alias="BIRD")
    """)
    follows(
        lambda: module.Settings().model_dump(),
        lambda: os.environ.update(edit) if edit else code.write(".env", "APP_WIDTH=7"),
        harmless=lambda: os.environ.update(UNRELATED="1"),
    )


def test_a_variable_that_omegaconf_fills_in_counts(follows):
    omegaconf = pytest.importorskip("omegaconf")
    follows(
        lambda: omegaconf.OmegaConf.create({"bird": "${oc.env:BIRD,owl}"}).bird,
        lambda: os.environ.update(BIRD="swan"),
        harmless=lambda: os.environ.update(UNRELATED="1"),
    )


def test_a_variable_that_dotenv_fills_in_counts(code, follows):
    dotenv = pytest.importorskip("dotenv")
    code.write(".env", "NEST=${BIRD}/nest")
    follows(
        lambda: dotenv.dotenv_values(".env")["NEST"],
        lambda: os.environ.update(BIRD="swan"),
        harmless=lambda: os.environ.update(UNRELATED="1"),
    )


def test_a_variable_that_the_function_loads_holds_until_the_file_or_the_shell_says_otherwise(code):
    dotenv = pytest.importorskip("dotenv")

    def in_a_new_process(**variables):
        with mock.patch.dict(os.environ, variables):
            birds = cached_map(numbers(3), lambda row: {"out": dotenv.load_dotenv(".env") and os.environ["BIRD"]})
        return birds["out"][0], last().status

    code.write(".env", "BIRD=owl")
    assert [in_a_new_process(), in_a_new_process()] == [("owl", "miss"), ("owl", "hit")]
    assert in_a_new_process(BIRD="swan") == ("swan", "miss")
    code.write(".env", "BIRD=wren")
    assert in_a_new_process() == ("wren", "miss")


@pytest.mark.slow
def test_the_address_that_a_client_takes_from_a_variable_counts_and_its_key_does_not(follows):
    openai = pytest.importorskip("openai")
    os.environ.update(OPENAI_API_KEY="made-up", OPENAI_BASE_URL="http://127.0.0.1:1/")
    follows(
        lambda: str(openai.OpenAI().base_url),
        lambda: os.environ.update(OPENAI_BASE_URL="http://127.0.0.1:2/"),
        harmless=lambda: os.environ.update(OPENAI_API_KEY="rotated"),
    )
