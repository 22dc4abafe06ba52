"""Finds the code that can see the names of variables and functions: through frames, logs or the text of an error."""

from __future__ import annotations

import ast
import logging
from typing import Any

from dscache.code import origin, trees
from dscache.code.scopes import Local
from dscache.keys.hash.slots import Absent
from dscache.keys.walk import members
from dscache.keys.walk.program import Program, Site, is_logging


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each of these leads to a frame, a namespace or a log record.
_REFLECTION = _words(
    """locals globals exec breakpoint __self__ __globals__ __closure__ __code__ __subclasses__ __import__ import_module
    _getframe _getframemodulename _current_frames settrace setprofile f_back f_code f_locals f_globals tb_frame gi_frame
    gi_code cr_frame cr_code ag_frame ag_code get_coro get_stack addHandler findCaller funcName
    redirect_stdout redirect_stderr format_exc format_exception format_stack format_tb extract_stack extract_tb
    print_stack print_exception print_tb walk_stack walk_tb TracebackException StackSummary
    __defaults__ __kwdefaults__ fingerprint Hasher"""
)
# These libraries look at their caller's frame, or at code.
_REFLECTING = _words(
    """cloudpickle cProfile devtools dill dis duckdb executing formulaic gc icecream inspect linecache marshal numexpr
    pandasql patsy pdb profile sorcery statsmodels varname"""
)
_EVALUATES = _words("eval evaluate query sql SQLContext")  # They look up the names in a text among the caller's.
_GIVES_ERRORS = _words("exc_info __context__ __cause__ __exit__ __aexit__ excepthook outcome last_attempt")
_ERRORS_WITH_NAMES = (TypeError, NameError, UnboundLocalError)


def sees_all_names(program: Program) -> bool:
    """Whether the code may look at its own frames, namespaces or source."""
    found = program.walk.found
    if found.names & _REFLECTION or found.libraries.keys() & _REFLECTING:
        return True
    if any(name.startswith("any ") for element in found.elements.values() for name in element.links):
        return True
    if found.held_names & {"vars", "dir", *_EVALUATES}:  # Code may call these under other names.
        return True
    if "logging" in found.libraries and _keeps_log_records():
        return True
    named = program.sites(ast.Name | ast.Attribute) if found.names & (_EVALUATES | {"vars", "dir"}) else []
    return any(_looks_up_names(site) for site in named if not site.local)


def _looks_up_names(site: Site) -> bool:
    name, has_arguments = trees.last_name(site.node), site.is_called and bool(site.parent.args or site.parent.keywords)
    if name in ("vars", "dir") and isinstance(site.node, ast.Name):
        return not has_arguments
    is_method = isinstance(site.node, ast.Attribute) and site.is_called and not has_arguments  # As in `model.eval()`.
    is_own = isinstance(site.node, ast.Name) and members.is_users(site.function.slot(name).get())
    return name in _EVALUATES and not is_method and not is_own and (site.is_called or isinstance(site.node, ast.Name))


def _keeps_log_records() -> bool:
    """Whether some logger writes where the program can read it back. A record names the function that logged it."""
    loggers: list[Any] = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    return any(
        origin.is_user_class(type(it)) or hasattr(getattr(it, "stream", None), "getvalue") or _has_buffer(it)
        for it in handlers
    )


def _has_buffer(handler: logging.Handler) -> bool:
    return hasattr(handler, "buffer") or hasattr(handler, "queue")


def sees_errors(program: Program) -> bool:
    """Whether a result may have the text of an error that Python words, which can name a function or a variable."""
    if program.walk.found.names & _GIVES_ERRORS:
        return True
    for call in program.sites(ast.Call):
        asks = trees.last_name(call.node.func) == "exception" and not call.node.args
        if asks or any(it.arg in ("return_exceptions", "retry_error_callback") for it in call.node.keywords):
            return True
    handlers = (it for it in program.sites(ast.ExceptHandler) if it.local and _may_catch_those(program, it))
    return any(not _is_only_reported(read) for it in handlers if it.local for read in it.function.reads(it.local))


def _may_catch_those(program: Program, handler: Site) -> bool:
    kinds = getattr(handler.node.type, "elts", [handler.node.type])
    for cls in (program.value(handler.at(kind)) for kind in kinds):
        if cls is Absent or not isinstance(cls, type) or "Group" in cls.__name__:
            return True
        if any(issubclass(error, cls) for error in _ERRORS_WITH_NAMES):
            return True
    return False


def _is_only_reported(error: Site) -> bool:
    """Whether a use of an error only takes its type, raises it again, or prints or logs it."""
    parent = error.parent
    if isinstance(parent, ast.Call) and trees.last_name(parent.func) in ("type", "isinstance"):
        return True
    statement = next(it for it in error.around() if isinstance(it, ast.stmt))
    if isinstance(statement, ast.Raise):
        return error.node in (statement.exc, statement.cause)
    return is_logging(error.at(statement))


def may_be_unbound(site: Site, local: Local) -> bool:
    """Whether a variable may be read before it has a value. False only if all its uses follow its first assignment."""
    scopes = site.function.scopes
    bindings = scopes.bindings(local)
    if any(isinstance(it, ast.ExceptHandler) or isinstance(getattr(it, "ctx", None), ast.Del) for it in bindings):
        return not all(isinstance(it, ast.ExceptHandler) for it in bindings) or not _all_within(site, local, bindings)
    first = site.at(bindings[0])
    if isinstance(first.node, ast.arg) or len(getattr(local.scope, "generators", ())) == 1:
        return False
    statement = next((it for it in first.around() if isinstance(it, ast.stmt)), None)
    if isinstance(statement, ast.For | ast.With) and not isinstance(first.parent, ast.NamedExpr):
        return not _all_within(site, local, statement.body)
    if not isinstance(statement, ast.Assign) or isinstance(first.parent, ast.NamedExpr):
        return True
    blocks = (it for _, it in ast.iter_fields(site.function.parent_of[statement]) if isinstance(it, list))
    block = next(it for it in blocks if statement in it)
    return not _all_within(site, local, block[block.index(statement) + 1 :])


def _all_within(site: Site, local: Local, nodes: list[Any]) -> bool:
    return all(any(it in nodes for it in read.around()) for read in site.function.reads(local))
