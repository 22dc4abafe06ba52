"""An installed package counts by its files, and so do the plug-ins that a function looks up."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

from dscache.code import origin

LOWER = {"acme/__init__.py": "from .clean import clean", "acme/clean.py": "def clean(text): return text.lower()"}
UPPER = {**LOWER, "acme/clean.py": "def clean(text): return text.upper()"}
FOLDER, URL = {"url": "file:///src/acme", "dir_info": {}}, {"url": "file:///acme.git", "vcs_info": {"vcs": "git"}}
SCRIPT = """
import json, os, site
site.addsitedir("site-packages")
import dscache
from datasets import Dataset
{imports}

def fn(row):
    with open("calls.log", "a") as log:
        log.write(".")
    return {{"out": {expression}}}

def step():
    result = dscache.cached_map(Dataset.from_dict({{"text": ["Owl"]}}), fn, **{options!r})
    report = dscache.history()[-1]
    print(json.dumps([result["out"][0], report.status, str(report), report.accept_token]))

step()
{then}
"""


class Site:
    """A project with a folder of installed packages, which it fills as an installer would."""

    def __init__(self, home):
        self.home, self.folder = home, home / "site-packages"

    def install(self, files, name="acme", version="1.0", tag="py3-none-any", requires=(), source=None, **more):
        self.remove(name)
        info, lines = f"{name}-{version}.dist-info", []
        needs = "".join(f"Requires-Dist: {it}\n" for it in requires)
        about = {"METADATA": f"Name: {name}\nVersion: {version}\n{needs}", "WHEEL": f"Tag: {tag}\n", **more}
        about |= {"direct_url.json": json.dumps(source)} if source else {}
        for path, text in (files | {f"{info}/{path}": text for path, text in about.items()}).items():
            self.write(path, text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
            lines.append(f"{path},sha256={digest},{len(text.encode())}\n")
        self.write(f"{info}/RECORD", "".join(lines))

    def plug_in(self, name, text):
        points = {"entry_points.txt": f"[acme.cleaners]\n{name} = {name}:clean\n"}
        self.install({f"{name}.py": f"def clean(text): return {text!r}"}, name, **points)

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(text.encode())

    def remove(self, name):
        for path in [*self.folder.glob(f"{name}[-.]*"), *self.folder.glob(name)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def steps(self, expression='clean(row["text"])', imports="from acme import clean", then="", env=(), **options):
        code = SCRIPT.format(imports=imports, expression=expression, options=options, then=then)
        printed, _ = run(self.home, code, env={"PYTHONDONTWRITEBYTECODE": "1", **dict(env)})
        return [json.loads(line) for line in printed.splitlines()]

    def step(self, *args, **kwargs):
        """The output, and whether the function was called."""
        (self.home / "calls.log").unlink(missing_ok=True)
        [(out, _, self.verdict, self.token)] = self.steps(*args, **kwargs)
        return out, (self.home / "calls.log").exists()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Site(tmp_path)


def large(files):
    return files | {f"acme/part{number}.py": "" for number in range(100)}


@pytest.mark.forks
@pytest.mark.parametrize("source", [None, FOLDER, URL], ids=["by name", "folder", "git"])
@pytest.mark.parametrize("options", [{}, {"num_proc": 1}], ids=["here", "spawned"])
@pytest.mark.thorough
def test_a_package_that_is_installed_again_misses_if_it_differs(site, source, options):
    results = []
    for files in (LOWER, LOWER, UPPER):
        site.install(files, source=source)
        results.append(site.step(env={"DSCACHE_START_METHOD": "spawn"}, **options))
    assert results == [("owl", True), ("owl", False), ("OWL", True)]
    assert "acme" in site.verdict


@pytest.mark.parametrize("size", [dict, large], ids=["small", "large"])
@pytest.mark.parametrize("path", ["acme/lazy.py", "acme/mark.txt", "helper.py", "deeper/__init__.py"])
@pytest.mark.thorough
def test_a_fix_by_hand_misses_wherever_it_is(site, size, path):
    clean = """def clean(text):
        import helper, importlib.resources
        from . import lazy
        return lazy.MARK + helper.MARK + importlib.resources.files("acme").joinpath("mark.txt").read_text()"""
    files = {"acme/__init__.py": clean, "acme/lazy.py": "MARK = 'a'", "acme/mark.txt": "'a'"}
    site.install(size(files), requires=["helper>=1"])
    site.install({"helper.py": "import deeper\nMARK = 'a' + deeper.MARK"}, "helper", requires=["deeper"])
    site.install({"deeper/__init__.py": "MARK = 'a'"}, "deeper")
    assert [site.step(), site.step()] == [("aaa'a'", True), ("aaa'a'", False)]
    site.write(path, (site.folder / path).read_text().replace("'a'", "'b'"))
    out, was_called = site.step()
    assert (out.count("b"), was_called) == (1, True)


@pytest.mark.parametrize(("size", "is_called"), [(dict, True), (large, False)], ids=["small", "large"])
def test_the_version_of_a_dependency_counts_under_a_small_package(site, size, is_called):
    site.install(size(LOWER), requires=["helper"])
    site.install({"helper.py": ""}, "helper")
    site.step()
    site.install({"helper.py": "NEW = 1"}, "helper", "2.0")
    assert site.step() == ("owl", is_called)


def test_of_a_package_from_a_folder_only_reached_code_and_data_count(site):
    clean = "import pkgutil\ndef clean(text): return pkgutil.get_data('acme', 'a.txt').decode()\ndef train(): return 1"
    results = []
    for code, data in ((clean, "one"), (clean.replace("1", "2"), "one"), (clean, "two")):
        site.install({"acme/__init__.py": code, "acme/a.txt": data}, source=FOLDER)
        results.append(site.step())
    assert results == [("one", True), ("one", False), ("two", True)]


def test_a_wheel_for_another_platform_hits_unless_its_code_differs(site):
    windows = {name: text + "\r\n" for name, text in LOWER.items()} | {"acme/_core.pyd": "2", "acme/_build.py": "W=1"}
    site.install(LOWER | {"acme/_core.so": "1", "acme/_build.py": ""}, tag="cp311-cp311-manylinux_x86_64")
    site.step()
    site.install(windows, tag="cp312-cp312-win_amd64")
    assert site.step() == ("owl", False)
    site.install(windows | UPPER, tag="cp312-cp312-win_amd64")
    assert site.step() == ("OWL", True)


def test_rows_of_code_that_was_loaded_before_a_fix_serve_no_later_process(site):
    site.install(LOWER)
    fix = f"import pathlib; pathlib.Path('site-packages/acme/clean.py').write_text({UPPER['acme/clean.py']!r})"
    assert site.step(imports=f"from acme import clean\n{fix}") == ("owl", True)
    assert site.step() == ("OWL", True)


def test_a_fix_counts_once_it_is_reloaded(site):
    site.install(large(LOWER))
    then = f"""import importlib, pathlib
pathlib.Path(acme.__file__).write_text({UPPER["acme/clean.py"]!r})
importlib.reload(acme)
step()
step()"""
    results = site.steps('acme.clean(row["text"])', "import acme", then)
    assert [result[:2] for result in results] == [["owl", "miss"], ["OWL", "miss"], ["OWL", "hit"]]


def test_an_ignored_package_does_not_count(site):
    for files in (LOWER, UPPER):
        site.install(files)
        result = site.step(ignore=["acme"])
    assert result == ("owl", False)


@pytest.mark.parametrize(("name", "more"), [("acme", {"INSTALLER": "conda"}), ("dscache", {}), ("datasets", {})])
def test_some_packages_from_a_folder_stay_libraries(site, name, more):
    site.install(LOWER, name, source=FOLDER, **more)
    assert not origin.is_user_file(str(site.folder / "acme" / "clean.py"))


@pytest.mark.parametrize("source", [FOLDER, URL], ids=["folder", "git"])
def test_rows_from_when_only_the_version_counted_are_offered(site, source, cache):
    from dscache.store import format as records

    site.install(LOWER)  # This gives the key that the release computed, whatever the source.
    site.step()
    [path] = cache.glob("recipes/*/recipe.json")
    recipe = {name: it for name, it in json.loads(path.read_text()).items() if name not in ("seal", "rules")}
    path.write_text(json.dumps({"seal": records.digest_json(recipe), **recipe}))
    site.install(LOWER, source=source)
    assert site.step() == ("owl", True)
    assert "acme is keyed by a newer rule" in site.verdict.splitlines()[0]
    assert site.token


LOOK_UPS = {
    "entry points": "[it.load()('') for it in sorted(entry_points(group='acme.cleaners'))]",
    "modules": "[import_module(it.name).clean('') for it in pkgutil.iter_modules() if it.name.startswith('acme_')]",
    "spec": "[import_module(it).clean('') for it in ('acme_a', 'acme_b') if importlib.util.find_spec(it)]",
    "host": "[plug_in('') for plug_in in __import__('host').PLUG_INS]",
}


@pytest.mark.parametrize("way", LOOK_UPS)
@pytest.mark.thorough
def test_a_plug_in_counts_when_it_comes_changes_or_goes(site, way):
    imports = "import importlib.util, pkgutil\nfrom importlib import import_module\n"
    imports += "from importlib.metadata import entry_points"
    host = f"{imports}\nPLUG_INS = [it.load() for it in sorted(entry_points(group='acme.cleaners'))]"
    site.install({"host.py": host}, "host")
    site.plug_in("acme_a", "a")
    results = [site.step(LOOK_UPS[way], imports)]
    for change in (lambda: None, lambda: site.plug_in("acme_b", "b"), lambda: site.plug_in("acme_b", "c")):
        change()
        results.append(site.step(LOOK_UPS[way], imports))
    assert results == [(["a"], True), (["a"], False), (["a", "b"], True), (["a", "c"], True)]
    site.remove("acme_a")
    assert site.step(LOOK_UPS[way], imports) == (["c"], True)


def test_a_variable_that_a_small_package_reads_counts_unless_it_is_a_credential(site):
    site.install({"acme.py": "import os\ndef clean(text): return os.getenv('ACME_TOKEN') and os.getenv('ACME_MODE')"})
    results = [site.step(env={"ACME_MODE": mode, "ACME_TOKEN": token}) for mode, token in ("a1", "a2", "b2")]
    assert results == [("a", True), ("a", False), ("b", True)]


def test_a_version_that_the_function_asks_for_counts(site):
    for version in ("1.0", "2.0"):
        site.install(LOWER, version=version)
        assert site.step("metadata.version('acme')", "from importlib import metadata") == (version, True)


@pytest.mark.forks
@pytest.mark.parametrize("options", [{}, {"num_proc": 1}], ids=["here", "spawned"])
@pytest.mark.parametrize("setting", ["acme.config.END = %r", "from acme.config import ENDS\nENDS.append(%r)"])
@pytest.mark.thorough
def test_a_setting_inside_a_library_counts(site, setting, options):
    clean = "from . import config\ndef clean(text): return text + config.END + ''.join(config.ENDS)"
    site.install({"acme/__init__.py": clean, "acme/config.py": "END, ENDS = '', []"})
    lines = ("", setting % "!", setting % "!", setting % "?")
    env = {"DSCACHE_START_METHOD": "spawn"}
    results = [site.step('acme.clean(row["text"])', f"import acme\n{it}", env=env, **options) for it in lines]
    assert results == [("Owl", True), ("Owl!", True), ("Owl!", False), ("Owl?", True)]


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_real_installers_are_understood(site, installer):
    pytest.importorskip("setuptools", "70.1")
    uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.prefix).with_name(".venv-uv") / "bin")
    if not (uv if installer == "uv" else pytest.importorskip("pip")):
        pytest.skip("uv is not installed")
    command = [uv, "pip", "install", "--python", sys.executable] if installer == "uv" else []
    command = command or [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--upgrade", "--force-reinstall"]
    results, source = [], site.home / "source"
    for files in (LOWER, LOWER | {"acme/train.py": "RATE = 1"}, UPPER):
        shutil.rmtree(source, ignore_errors=True)
        (source / "acme").mkdir(parents=True)
        for path, text in (files | {"pyproject.toml": "[project]\nname = 'acme'\nversion = '1.0'"}).items():
            (source / path).write_text(text)
        subprocess.run([*command, *offline, "--target", site.folder, source], check=True, capture_output=True)
        results.append(site.step())
    assert results == [("owl", True), ("owl", False), ("OWL", True)]
