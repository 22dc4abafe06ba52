import gc
import re

import ipywidgets as widgets
import pytest
from support import calls, numbers, wait_for

import dscache
from dscache import progress
from dscache.notebook import panel as panel_module

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def panel(monkeypatch):
    monkeypatch.setattr(progress, "runs", [])
    yield dscache.panel()
    for shown in list(panel_module._shown):
        shown.close()


def everything(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from everything(child)


def html(panel):
    return " ".join(widget.value for widget in everything(panel) if isinstance(widget, widgets.HTML))


def text(panel):
    return " ".join(re.sub("<[^>]*>", " ", html(panel)).split())


def press(panel, label, index=0):
    [w for w in everything(panel) if isinstance(w, widgets.Button) and w.description.startswith(label)][index].click()


def scale(factor, rows=3, **options):
    return dscache.cached_map(numbers(rows), lambda row: {"x": row["n"] * factor}, **{"name": "scaled", **options})


def test_an_empty_panel_says_what_to_do(panel):
    assert "No step has run yet" in text(panel)


def test_it_follows_the_newest_step_until_another_is_selected(panel):
    scale(2), scale(3), scale(3)
    assert "1 Hits 0 Partial hits 2 Misses" in text(panel)
    assert "Nothing in its key changed" in text(panel)
    press(panel, "Show scaled, miss")
    scale(3, rows=4)
    assert all(part in text(panel) for part in ("factor changed", "What the key holds", "1 other version"))


def test_users_text_stays_text(panel):
    def fail(row):
        raise ValueError(label)

    for label in ("plain", MARKUP):  # noqa: B007
        dscache.cached_map(numbers(1), fail, name=MARKUP, on_error="skip")
    assert "<img" not in html(panel)
    assert html(panel).count("&lt;img") > 4


def test_removal_needs_a_preview_and_a_confirmation(panel, cache):
    scale(2), scale(3)
    gc.collect()
    next(w for w in everything(panel) if isinstance(w, widgets.Dropdown)).value = "All but each step's latest version"
    press(panel, "Preview clean-up")
    assert "Would remove 1 version" in text(panel)
    press(panel, "Cancel")
    assert len(list(cache.glob("recipes/*"))) == 2
    press(panel, "Preview clean-up")
    press(panel, "Confirm removal")
    assert ("Removed 1 version" in text(panel), len(list(cache.glob("recipes/*"))), calls()) == (True, 1, 0)


def test_a_thousand_runs_take_no_more_widgets_and_can_be_paged(panel):
    for _ in range(7):
        scale(2)
    count, size = len(list(everything(panel))), len(html(panel))
    progress.runs.extend(progress.runs[-1:] * 993)
    progress.notify()
    press(panel, "Older")
    wait_for(lambda: "7 to 12 of 1,000" in text(panel))
    assert len(list(everything(panel))) == count
    assert len(html(panel)) < size * 1.1
