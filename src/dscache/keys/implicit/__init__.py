"""What decides a result though the function never names it. Start at `process_inputs.py`.

That adds settings of the process, seeds, patched libraries and entries of registries to a key. `clock/` adds today's
date, and `stale_reloads` the objects that a reload has left with old code. `library_reads` has what is checked before
reuse instead: installed packages and the settings inside them.
"""
