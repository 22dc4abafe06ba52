"""From a function to its recipe: everything but the rows that decides a result."""

from dscache.keys.capture import Capture, describe, fingerprint
from dscache.keys.hash.custom import register_hasher
from dscache.keys.implicit.process_settings import ThreadSettings
from dscache.keys.recipe import Ingredient, Recipe, compare

__all__ = ["Capture", "Ingredient", "Recipe", "ThreadSettings", "compare", "describe", "fingerprint", "register_hasher"]
