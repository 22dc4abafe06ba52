"""The rules of keys that the first release did not have, in the words of a verdict.

Whatever is keyed by one of them carries its sentence, so that a miss after an upgrade is not blamed on the user.
"""

CACHE_SIZE = "the size of a bounded functools cache does not count"
CLIENT = "a client counts by where and what it asks, not by credentials, time-outs or retries"
CONFIG = "a config counts by the settings that are read"
GETTER = "an object that a cached getter holds counts"
INSTALLED = "a package that was installed from a folder or a URL counts by its code, and not by its version alone"
LEFTOVER = "what a reload left behind counts"
PROCESS = "settings of the process count"
REGISTRY = "an entry that your code has added to a registry counts"
SEED = "the seed of a global random generator counts"
SETTLING = "what the first call sets up is not state"
SETUP = "a library's object counts by how it was set up"
WHOLE_VALUE = "fill values, field metadata and all pages of an image count"

PACKAGES = "installed packages"  # The label of INSTALLED, which every recipe has that was made under that rule.
