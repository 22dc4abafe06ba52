"""Makes a step's canonical digest, which is equal for two keys that differ only in ways that cannot matter.

It describes the same walk as the key, with numbers in place of the names of variables and functions, and without the
parts of values that no code can observe.

| Part | Job |
|---|---|
| `form.py` | Describes all that the step leads to. Start here |
| `parts.py` | Describes one value by what its uses can observe |
| `names.py` | Numbers the local variables of one function |
| `visibility.py` | Finds the code that can see names |
"""

from dscache.keys.canonical.form import digest_of

__all__ = ["digest_of"]
