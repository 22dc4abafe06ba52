"""From a function to its recipe: everything but the rows that decides a result."""

from dscache.keys.capture import Capture, describe, fingerprint
from dscache.keys.custom import register_hasher
from dscache.keys.process import ThreadSettings
from dscache.keys.recipe import Ingredient, Recipe, compare

__all__ = ["Capture", "Ingredient", "Recipe", "ThreadSettings", "compare", "describe", "fingerprint", "register_hasher"]
