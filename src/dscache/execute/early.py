"""Letting go of a large batch's Python objects as soon as its call returns.

Outputs are encoded many calls at a time. By then their texts would have left the processor's cache, and each batch
would have had to take fresh memory. For a light function, that costs a quarter of the step.
"""

from __future__ import annotations

from typing import Any

from dscache.execute.inputs import Inputs
from dscache.muting import unobserved
from dscache.options import Options
from dscache.tables.encode import convert_texts

EARLY_CONVERSION_ROWS = 100  # Smaller batches are quicker to convert together.


def _converts_early(inputs: Inputs, options: Options) -> bool:
    is_plain_map = inputs.batched and not (inputs.for_filter or inputs.format or options.features)
    return is_plain_map and int(inputs.block.lengths[0]) >= EARLY_CONVERSION_ROWS


def _convert_early(row: Any, output: Any) -> None:
    """Convert the texts that a call has made, and forget the inputs that it neither changed nor handed back."""
    if type(output) is not dict and output is not row:
        return
    given = {id(values[row.call]): values for values in row.inputs.on_demand().values() if row.call in values}
    unused = given.copy()
    for columns in (row.edits or {}, {} if output is row else output):
        for name, values in list(columns.items()):
            if id(values) in given:
                unused.pop(id(values), None)
            elif type(values) is list:
                with unobserved():  # Arrow looks at an environment variable.
                    columns[name] = convert_texts(values) or values
    for column in unused.values():
        if column.is_flat and not column.changed(row.call):
            column.forget(row.call)
