"""Reads from a verdict what the tests of keys ask about."""

import re


def state_in(report):
    """The names of the state that a step was found to have, or ""."""
    found = re.search(r"The function changes (.*?), so its calls depend on each other", " ".join(report.notes))
    return found[1] if found else ""
