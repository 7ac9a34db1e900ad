"""The queries of the commands, the board and the reports. They need only `sqlite3`, so that those start fast."""
