"""A step is a function, its options and its source. It says which calls it is made of, and what its recipe is."""

from dscache.step.generator import GeneratorStep
from dscache.step.map import MapStep
from dscache.step.protocol import Source, Step, column_names, fingerprints

__all__ = ["GeneratorStep", "MapStep", "Source", "Step", "column_names", "fingerprints"]
