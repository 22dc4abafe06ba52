"""A step is a function, its options and its source. It says which calls it is made of, and what its recipe is."""

from dscache.step.generator import GeneratorStep
from dscache.step.map import MapStep

__all__ = ["GeneratorStep", "MapStep", "Step"]

Step = MapStep | GeneratorStep
