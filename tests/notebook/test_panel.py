import re

import ipywidgets as widgets
import pytest
from support import bytes_in, called, calls, numbers, wait_for

import dscache
from dscache import progress
from dscache.cli import main
from dscache.display.report import size
from dscache.notebook import panel as panel_module
from dscache.notebook.panel import detail, live

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def panel(monkeypatch):
    monkeypatch.setattr(progress, "runs", [])
    monkeypatch.setattr(live, "REST", 0)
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


def choose(panel, label):
    next(w for w in everything(panel) if isinstance(w, widgets.Dropdown)).value = label
    press(panel, "Preview clean-up")


def scale(factor, rows=3, **options):
    def times(row):
        called()
        return {"x": row["n"] * factor}

    dscache.cached_map(numbers(rows), times, **{"name": "scaled", **options})
    return calls()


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
        if row["n"]:
            raise ValueError(label)
        return {"x": label}

    for label in ("plain", MARKUP):  # noqa: B007
        dscache.cached_map(numbers(2), fail, name=MARKUP, on_error="skip")
    assert "<img" not in html(panel)
    assert html(panel).count("&lt;img") > 4


def test_a_thousand_runs_take_no_more_widgets_and_can_be_paged(panel):
    for _ in range(7):
        scale(2)
    count, length = len(list(everything(panel))), len(html(panel))
    progress.runs.extend(progress.runs[-1:] * 993)
    progress.notify()
    press(panel, "Older")
    wait_for(lambda: "7 to 12 of 1,000" in text(panel))
    assert len(list(everything(panel))) == count
    assert len(html(panel)) < length * 1.1


def test_an_undone_edit_is_not_called_unchanged(panel):
    scale(2), scale(3), scale(2)
    assert "Nothing in its key changed" not in text(panel)
    assert all(part in text(panel) for part in ("a version that the cache already had", "3 -&gt; 2"))


def test_a_selected_step_shows_its_rows_without_a_call_and_a_large_one_asks_first(panel, monkeypatch):
    scale(2, rows=4)
    assert "Its first rows" in text(panel)
    assert "Rows changed" not in text(panel)
    monkeypatch.setattr(detail, "UNASKED_ROWS", 3)
    scale(7, rows=4)
    assert "x after" not in text(panel)
    press(panel, "Show its rows")
    assert all(part in text(panel) for part in ("3 of 4 rows", "x before 6 x after 21"))
    assert calls() == 0


def test_a_step_in_the_graph_can_be_selected_and_lists_all_its_failures(panel):
    def every_third(row):
        return {"x": 1 / (row["n"] % 3)}

    data = dscache.cached_map(numbers(330), every_third, name="ds", on_error="skip")
    dscache.cached_filter(data, lambda row: row["n"] < 9, name="ds")
    assert all(part in text(panel) for part in ("330 → 220 rows", "220 → 6 rows"))
    assert "failed rows" not in text(panel)
    press(panel, "Select ds:every_third")
    assert all(part in text(panel) for part in ("110 failed rows", "row 297 ZeroDivisionError"))
    press(panel, "Next failures")
    assert "row 327 ZeroDivisionError" in text(panel)


def test_removal_needs_a_preview_and_a_confirmation(panel, cache):
    scale(2), scale(3)
    choose(panel, "All but each step's latest version")
    assert "Would remove 1 version" in text(panel)
    press(panel, "Cancel")
    assert len(list(cache.glob("recipes/*"))) == 2
    press(panel, "Preview clean-up")
    press(panel, "Confirm removal")
    assert "Removed 1 version" in text(panel)
    assert (scale(3), scale(2)) == (0, 3)
    assert "Removed" not in text(panel)


def test_removing_a_step_spares_the_version_that_another_step_shares(panel, cache):
    scale(2, name="train"), scale(2, name="test")
    total = size(bytes_in(cache / "recipes"))
    assert f"1 version, {total} test times 3 rows · 1 version {total}" in text(panel)
    assert "train times 3 rows · 1 version shared" in text(panel)
    choose(panel, "Step test")
    assert "The step train uses" in text(panel) and "Nothing to remove" not in text(panel)
    press(panel, "Confirm removal")
    assert "test times" not in text(panel)
    assert scale(2, name="train") == 0


def test_storage_marks_an_unfinished_version_and_keeps_the_finished_one(panel):
    scale(2)
    with pytest.raises(TypeError):
        scale(None)
    assert "2 versions unfinished" in text(panel) and "1 Misses 1 Stopped" in text(panel)
    choose(panel, "All but each step's latest version")
    assert "Nothing to remove" in text(panel)


def test_a_confirmation_goes_by_the_cache_as_it_is_then(panel, monkeypatch):
    scale(2)
    choose(panel, "Step scaled")
    main(["rm", "scaled"])
    press(panel, "Confirm removal")
    assert all(part in text(panel) for part in ("Nothing to remove", "The cache is empty"))

    scale(2)
    choose(panel, "Step scaled")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(progress, "watchers", [])
        scale(3)
    press(panel, "Confirm removal")
    assert "nothing was removed. Would remove 2 versions" in text(panel)


def boxes(panel):
    return re.findall(r'class="dsc-box[^"]*" title="([^"]*)"', html(panel))


def test_a_selected_box_follows_its_step_and_goes_with_it(panel):
    scale(2), scale(5, name="other")
    press(panel, "Select scaled")
    scale(3), scale(5, name="other")
    assert "factor changed" in text(panel)
    main(["rm", "scaled"])
    progress.notify()
    assert "scaled" not in boxes(panel) and "other" in boxes(panel) and "factor changed" not in text(panel)


def test_storage_and_ls_count_the_rows_that_are_cached_and_not_those_of_a_trial(panel, capsys):
    scale(2, rows=40), scale(2, rows=40, mode="refresh"), scale(2, rows=5)
    main(["ls"])
    assert "scaled times 40 rows" in text(panel) and re.search(r"\b40 +[\d.]+ kB", capsys.readouterr().out)


def test_storage_names_another_folder_and_keeps_the_default_one(panel, tmp_path):
    scale(2), scale(3, name="aside", cache_dir=tmp_path)
    assert all(part in text(panel) for part in (f"Storage in {tmp_path}", "scaled times", "aside times"))
    choose(panel, f"Step aside in {tmp_path}")
    press(panel, "Confirm removal")
    assert "aside times" not in text(panel) and scale(2) == 0


def test_a_removed_step_whose_files_are_in_use_leaves_no_nameless_one(panel):
    held = dscache.cached_map(numbers(3), lambda row: {"twice": 2 * row["n"]}, name="held")
    assert text(panel).count("lambda row: {&quot;twice&quot;") == 3  # In the selected step, its key and Storage.
    choose(panel, "Step held")
    press(panel, "Confirm removal")
    assert "unnamed" not in text(panel) and "files of removed steps" in text(panel) and held


def test_a_kernel_leaves_a_still_and_notices_a_saved_module_between_cells(kernel):
    (kernel.folder / "words.py").write_text("STOP = {'a'}\n")
    (kernel.folder / "tidy.py").write_text("from words import STOP\ndef clean(row):\n    return {'x': len(STOP)}\n")
    kernel.run("%load_ext dscache\nimport dscache, support, tidy\nraw = support.numbers(3)")
    assert "Run its cell" in kernel.run("panel = dscache.panel()\npanel").html
    cell = "%%cached_map\ncleaned = raw.map(tidy.clean)\nkept = cleaned.shuffle(0).filter(lambda row: row['n'])"
    still = kernel.run(cell).html.rpartition('class="dsc-unstyled"')[2]
    assert re.findall(r"<td[^>]*>([^<]+)</td>", still)[4:7] == ["kept", "cleaned", "3 → 2 rows"]

    (kernel.folder / "words.py").write_text("STOP = {'a', 'the'}\n")
    while "not reloaded; affects cleaned, and after that kept" not in str(kernel.client.get_iopub_msg(timeout=60)):
        pass
    assert "code edited" in kernel.run("%dscache reload\nprint(panel._still)").text
    assert "code edited" not in kernel.run(cell).html
