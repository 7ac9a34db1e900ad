"""The work behind the commands that need no daemon: `eval`, `check`, `inspect`, `init`, `export` and the demo."""
