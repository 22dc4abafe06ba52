"""What the warm parent of kernels imports. Not dscache: a test decides when that is loaded."""

import importlib
from unittest import mock

for name in ("ipykernel.kernelapp", "ipywidgets"):
    importlib.import_module(name)

# As it is imported, tqdm looks for a running kernel to choose how it draws.
with mock.patch("IPython.get_ipython", lambda: mock.Mock(config=["IPKernelApp"])):
    importlib.import_module("tqdm.auto")

importlib.import_module("datasets")
assert importlib.import_module("tqdm.notebook").tqdm in importlib.import_module("tqdm.auto").tqdm.__mro__
