"""The input of every key case. A warm parent builds it for all its children."""

from datasets import Dataset
from keys.case_steps import ROWS

DATA = Dataset.from_list(ROWS)
