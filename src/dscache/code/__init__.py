"""Answers questions about the user's code without running it. Start at `origin.py` and `source.py`.

`source`, `syntax`, `trees` and `bytecode` read a function. `modules`, `lineage` and `reloading` follow edits to
modules. `origin`, `distributions` and `builds` tell the user's code from installed packages.
"""
