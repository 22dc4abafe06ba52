"""Reads and sets the settings of the process or thread that change what a library computes.

They count in a key where they differ from the default and the library is reached, and they are sent to workers.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

_PRECISIONS = ("highest", "high", "medium")
# Below `torch.backends`, in the order in which to set them, as each may change those after it.
_BACKEND_DEFAULTS = {
    "cudnn.allow_tf32": True,
    "fp32_precision": "none",
    "cudnn.fp32_precision": "none",
    **dict.fromkeys(("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"), "tf32"),
    **{f"{it}.fp32_precision": "none" for it in ("cuda.matmul", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")},
    **dict.fromkeys(("cudnn.enabled", "mkldnn.enabled"), True),
    **{f"cuda.matmul.allow_{it}_reduced_precision_reduction": True for it in ("fp16", "bf16")},
}

Values = dict[str, dict[str, Any]]  # By setting: those of its options that are not at their default.


def _matmul_precision(torch: Any) -> dict[str, str]:
    """The precision of torch's matrix products, as one word or else for each backend.

    Once it has been set for a single backend, torch may refuse to give the one word.
    """
    with suppress(RuntimeError):
        return {"": torch.get_float32_matmul_precision()}
    now = _backend_settings(torch)
    return {"": ", ".join(f"{now.get(f'{it}.matmul.fp32_precision')} for {it}" for it in ("cuda", "mkldnn"))}


def _set_matmul_precision(torch: Any, _: str, level: str) -> None:
    """Set the precision of matrix products. One that differs by backend is set later, with the backends."""
    torch.set_float32_matmul_precision(level if level in _PRECISIONS else _PRECISIONS[0])


def _backend_settings(torch: Any) -> dict[str, Any]:
    """The settings in `torch.backends`, without those that this version of torch lacks or refuses to give."""
    found = {}
    for path in _BACKEND_DEFAULTS:
        with suppress(AttributeError, RuntimeError):
            found[path] = attrgetter(path)(torch.backends)
    return found


def _set_backend_setting(torch: Any, path: str, value: Any) -> None:
    owner, _, name = f"backends.{path}".rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)


@dataclass(frozen=True)
class Setting:
    """A group of options in one module. `read` gives all of them, and `write` sets one."""

    name: str
    module: str
    read: Callable[[Any], Mapping[str, Any]]
    write: Callable[[Any, str, Any], Any]
    defaults: Callable[[Any], Mapping[str, Any]]
    counts_with: tuple[str, ...] = ()  # The libraries whose results it changes. With none, it is only sent to workers.
    setters: tuple[str, ...] = ()  # A function that calls one of these decides the options that it names.
    is_per_thread: bool = False
    only_for: tuple[str, ...] = ()  # If any, it counts only for code that uses one of these names.

    def changed(self) -> dict[str, Any]:
        """The options that are not at their default."""
        with suppress(Exception):  # Not loaded, or a version without it. No step fails over a setting.
            module = sys.modules[self.module]
            defaults = self.defaults(module)
            return {name: it for name, it in self.read(module).items() if name in defaults and it != defaults[name]}
        return {}

    def change_to(self, wanted: Mapping[str, Any]) -> None:
        """Set the options in `wanted`, and the others to their defaults.

        They are set in the order of the defaults, since one may set others. If one is refused, the worker's key shows
        that.
        """
        if (now := self.changed()) == wanted:
            return
        with suppress(ImportError):
            module = importlib.import_module(self.module)
            for name, default in self.defaults(module).items():
                with suppress(Exception):
                    if (name in now) != (name in wanted) or now.get(name) != wanted.get(name):
                        self.write(module, name, wanted.get(name, default))
                        now = self.changed()


def _attributes(module: str, **defaults: Any) -> Setting:
    """A setting whose options are variables of a module."""
    library = module.partition(".")[0]
    return Setting(module, module, vars, setattr, lambda _: defaults, (library,))


def _option(
    name: str, module: str, get: str, put: str, default: Any, *counts_with: str, per_thread: bool = False
) -> Setting:
    """A setting of one value, with a function that gets it and one that sets it."""

    def read(loaded: Any) -> dict[str, Any]:
        return {"": getattr(loaded, get)()}

    def write(loaded: Any, _: str, value: Any) -> None:
        getattr(loaded, put)(value)

    def defaults(loaded: Any) -> dict[str, Any]:
        return {"": default(loaded) if callable(default) else default}

    return Setting(name, module, read, write, defaults, counts_with, (put,), per_thread)


def _autocast(torch: Any) -> dict[str, Any]:
    return {it: torch.get_autocast_dtype(it) if torch.is_autocast_enabled(it) else None for it in _DEVICES}


def _set_autocast(torch: Any, device: str, dtype: Any) -> None:
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or (torch.bfloat16 if device == "cpu" else torch.float16))
    torch.clear_autocast_cache()


def _pandas_defaults(pandas: Any) -> dict[str, Any]:
    return {name: option.defval for name, option in pandas._config.config._registered_options.items()}


def _pandas_options(pandas: Any) -> dict[str, Any]:
    """All options of pandas, read without `get_option`, which warns about each deprecated one."""
    config = pandas._config.config
    return {name: holder[key] for name in config._registered_options for holder, key in [config._get_root(name)]}


def _set_time_zone(time: Any, name: str, zone: str | None) -> None:
    if zone is None:
        del os.environ[name]
    else:
        os.environ[name] = zone
    if hasattr(time, "tzset"):
        time.tzset()


def _locale(locale: Any) -> dict[str, str]:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE}


_DEVICES = ("cpu", "cuda", "mps", "xpu")
_LOCALE = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
TORCH = ("torch", "diffusers", "sentence_transformers", "timm", "torchaudio", "torchvision", "transformers")
_PRINTING = {
    **{"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False, "sign": "-"},
    **{"nanstr": "nan", "infstr": "inf", "formatter": None, "floatmode": "maxprec", "legacy": False},
}
# These settings are checked as a read, and are in no key.
TORCH_BACKENDS = Setting(
    "torch backends", "torch", _backend_settings, _set_backend_setting, lambda _: _BACKEND_DEFAULTS
)
SETTINGS = (
    Setting("torch autocast", "torch", _autocast, _set_autocast, lambda _: dict.fromkeys(_DEVICES), TORCH, (), True),
    Setting(
        "torch matmul precision",
        "torch",
        _matmul_precision,
        _set_matmul_precision,
        lambda _: {"": "highest"},
        TORCH,
        ("set_float32_matmul_precision",),
    ),
    TORCH_BACKENDS,
    _option("torch grad mode", "torch", "is_grad_enabled", "set_grad_enabled", True, per_thread=True),
    _attributes("PIL.ImageFile", LOAD_TRUNCATED_IMAGES=False),
    _attributes("PIL.Image", MAX_IMAGE_PIXELS=89_478_485),
    _attributes("PIL.PngImagePlugin", MAX_TEXT_CHUNK=1 << 20, MAX_TEXT_MEMORY=64 << 20),
    Setting(
        "numpy print options",
        "numpy",
        lambda numpy: numpy.get_printoptions(),
        lambda numpy, name, value: numpy.set_printoptions(
            **{"formatter": numpy.get_printoptions()["formatter"], name: value}
        ),
        lambda _: _PRINTING,
        ("numpy", "pandas"),
        ("set_printoptions",),
        is_per_thread=True,
    ),
    Setting(
        "numpy errors that raise",
        "numpy",
        lambda numpy: {name: it == "raise" for name, it in numpy.geterr().items()},
        lambda numpy, name, raises: numpy.seterr(**{name: "raise" if raises else "warn"}),
        lambda numpy: dict.fromkeys(numpy.geterr(), False),
        ("numpy",),
        ("seterr",),
        is_per_thread=True,
    ),
    Setting(
        "pandas options",
        "pandas",
        _pandas_options,
        lambda pandas, name, value: pandas.set_option(name, value),
        _pandas_defaults,
        ("pandas",),
        ("set_option",),
    ),
    Setting(
        "scikit-learn config",
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        lambda _: {"transform_output": "default", "assume_finite": False, "enable_metadata_routing": False},
        ("sklearn",),
        ("set_config",),
        is_per_thread=True,
    ),
    Setting(
        "locale",
        "locale",
        _locale,
        lambda locale, name, value: locale.setlocale(getattr(locale, name), value),
        lambda _: dict.fromkeys(_LOCALE, "C"),
        ("calendar", "datetime", "locale", "time"),
        ("setlocale",),
    ),
    Setting(
        "time zone",
        "time",
        lambda _: {"TZ": os.environ.get("TZ")},
        _set_time_zone,
        lambda _: {"TZ": None},
        ("datetime", "time"),
        only_for=("astimezone", "ctime", "fromtimestamp", "localtime", "mktime", "timestamp"),
    ),
    _option("first day of the week", "calendar", "firstweekday", "setfirstweekday", 0, "calendar"),
    _option("csv field limit", "csv", "field_size_limit", "field_size_limit", 1 << 17, "csv"),
    # These two count with their library's version, where stored keys have them.
    _option("torch dtype", "torch", "get_default_dtype", "set_default_dtype", lambda torch: torch.float32),
    Setting(
        "decimal context",
        "decimal",
        lambda decimal: {name: getattr(decimal.getcontext(), name) for name in ("prec", "rounding")},
        lambda decimal, name, value: setattr(decimal.getcontext(), name, value),
        lambda _: {"prec": 28, "rounding": "ROUND_HALF_EVEN"},
        is_per_thread=True,
    ),
)


def current(*, per_thread: bool) -> Values:
    """The changed options of the settings that belong to the thread, or of those that belong to the process."""
    return {setting.name: setting.changed() for setting in SETTINGS if setting.is_per_thread == per_thread}


def change_to(values: Values) -> None:
    for setting in SETTINGS:
        if setting.name in values:
            setting.change_to(values[setting.name])


@dataclass(frozen=True)
class ThreadSettings:
    """The caller's settings that a new thread would not inherit, such as `torch.no_grad()`."""

    values: Values

    @classmethod
    def here(cls) -> ThreadSettings:
        return cls(current(per_thread=True))

    def apply(self) -> None:
        change_to(self.values)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = current(per_thread=True)
        self.apply()
        try:
            yield
        finally:
            change_to(before)
