"""Makes a step's key: a hash of everything but the rows that decides its result. Start at `capture.py`.

| Part | Job |
|---|---|
| `hash/` | Hashes one value |
| `walk/` | Follows the function to the code and values that it reaches |
| `state/` | Decides whether a change that the running function makes to those values is state |
| `implicit/` | Adds what counts though no code names it, such as seeds and today's date |
| `canonical/` | Makes a second digest, which harmless edits such as renames leave as it is |
| `builder.py` | Repeats the walk until the key is complete |
| `ingredients.py`, `recipe.py` | Describe the key for people, and say how two keys differ |
"""

from dscache.keys.capture import Capture, describe, fingerprint
from dscache.keys.hash.custom import register_hasher
from dscache.keys.implicit.process_settings import ThreadSettings
from dscache.keys.recipe import Ingredient, Recipe, compare

__all__ = ["Capture", "Ingredient", "Recipe", "ThreadSettings", "compare", "describe", "fingerprint", "register_hasher"]
