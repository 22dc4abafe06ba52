import json

import pytest
from support import picture


@pytest.fixture
def folder(tmp_path):
    """Makes files under `tmp_path/data`. Those with the extension of a PNG are real pictures.

    A dict gives files their text, or with a list their lines of JSON.
    """

    def make(*entries):
        for entry in entries:
            for name, text in entry.items() if isinstance(entry, dict) else [(entry, entry)]:
                path = tmp_path / "data" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if name.lower().endswith(".png"):
                    picture(path, sum(name.encode()), side=4)
                else:
                    path.write_bytes(("\n".join(map(json.dumps, text)) if isinstance(text, list) else text).encode())
        return tmp_path / "data"

    return make
