"""From a function to its recipe: everything but the rows that decides a result."""

from dscache.keys.capture import Capture, describe, fingerprint
from dscache.keys.recipe import Ingredient, Recipe, compare
from dscache.keys.values import register_hasher

__all__ = ["Capture", "Ingredient", "Recipe", "compare", "describe", "fingerprint", "register_hasher"]
