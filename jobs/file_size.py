"""A `command` job: any script whose standard output ends with a JSON object."""

import json
import sys
from pathlib import Path

print(json.dumps({"megabytes": Path(sys.argv[1]).stat().st_size / 1e6}))
