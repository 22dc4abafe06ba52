"""Run notebooks in a real kernel and print their verdicts. With --save, write the outputs back."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    options["extra_arguments"] = ["--log-level=ERROR"]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": Path(path).parent}}, **options).execute()
    return notebook


def verdicts(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    bundles = (output.get("data", {}) for output in outputs)
    return [bundle["text/plain"] for bundle in bundles if "dscache-verdict" in bundle.get("text/html", "")]


if __name__ == "__main__":
    for name in (argument for argument in sys.argv[1:] if argument != "--save"):
        executed = execute(name)
        print(*verdicts(executed), sep="\n")
        if "--save" in sys.argv:
            nbformat.write(executed, name)
