"""Opens the projects that releases have scored, and reads all that they hold."""

import tarfile
from collections import Counter
from pathlib import Path


def unpack(release, project):
    with tarfile.open(Path(__file__).parent / release / "project.tar.gz") as archive:
        archive.extractall(project.root, filter="data")
    return project


def view_columns(project):
    views = project.column("SELECT name FROM sqlite_master WHERE type = 'view'")
    return {view: project.column("SELECT name FROM pragma_table_info(?)", view) for view in views}


def stored_rows(project, columns):
    """Without paths, which follow the project, and steps, which may be corrected."""
    kept = {view: [name for name in names if name not in ("path", "step")] for view, names in columns.items()}
    return {view: Counter(project.rows(f"SELECT {', '.join(names)} FROM {view}")) for view, names in kept.items()}


def stored_files(project):
    files = (path for folder in ("kept", "artifacts", "best") for path in (project.state / folder).rglob("*"))
    return {path: path.read_bytes() for path in files if path.is_file()}
