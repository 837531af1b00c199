"""The files that go into a package, by processor and with their hashes. `.ci/lock-runtime` chooses them."""

import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")
PINS: dict[str, Any] = json.loads(FILE.read_bytes())
