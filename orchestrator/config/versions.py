"""A job's version: a hash of everything that its scores depend on."""

import ast
import glob
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

import xxhash

from orchestrator.config.imports import imported_files
from orchestrator.config.jobs import DatasetJob, Job
from orchestrator.config.parts import Parts
from orchestrator.config.schema import Config
from orchestrator.core.files.drafts import write_atomically
from orchestrator.core.paths import absolute, is_url, shown
from orchestrator.core.usercode import is_reference, module_of, source_file

Stamp = tuple[int, int, int] | None
Stamps = tuple[tuple[str, Stamp], ...]
# Of data in a bucket: each object's address, and what tells its version.
Listing = tuple[tuple[str, str], ...]


def stamp(path: str | Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def expand(pattern: str, base: Path) -> list[Path]:
    """A path that exists as typed is not a glob, and neither is any leading part of it that exists."""
    literal = absolute(pattern, base)
    if not glob.has_magic(pattern) or os.path.exists(literal):
        return [literal]
    root = next(parent for parent in literal.parents if os.path.exists(parent))
    matches = glob.glob(str(literal.relative_to(root)), root_dir=root, recursive=True)
    return sorted(root / match for match in matches)


def _files_in(folder: Path, *, enter_links: bool = False) -> list[Path]:
    """`enter_links` is for those directly inside it, as a class's folder of images may be."""
    found: list[Path] = []
    with suppress(OSError):
        links = [path for path in folder.iterdir() if path.is_symlink()] if enter_links else []
        found += [file for link in links for file in _files_in(link)]
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        found += [Path(parent, name) for name in names]
    return sorted(found)


def _data_folders(job: Job, base: Path) -> list[Path]:
    return [path for text in job.data_patterns if os.path.isdir(path := absolute(text, base))]


def _named_files(job: Job, base: Path) -> list[Path]:
    """In an order that does not follow the config's, but tells which file has which role."""
    files = [source_file(module_of(name), base) for name in job.code]
    for pattern in filterfalse(is_url, (*job.data_patterns, *job.depends_on, *job.other_files)):
        for path in expand(pattern, base):
            files += _files_in(path, enter_links=pattern in job.data_patterns) if os.path.isdir(path) else [path]
    return [*filter(None, files), *(absolute(script, base) for script in job.scripts)]


def _imported_stamps(job: Job, base: Path) -> Stamps:
    sources = filter(None, (source_file(module_of(name), base) for name in job.code))
    scripts = (absolute(script, base) for script in job.scripts)
    files = imported_files(sources, base) + imported_files(scripts, base, are_run=True)
    return tuple((str(path), stamp(path)) for path in files)


def stamps_of(job: Job, config: Config) -> Stamps:
    return _named_stamps(job, config) + _imported_stamps(job, config.base)


def _named_stamps(job: Job, config: Config) -> Stamps:
    ours = f"{config.state.root}/", str(config.state.database)
    return tuple((path, stamp(path)) for path in map(str, _named_files(job, config.base)) if not path.startswith(ours))


def own_files(stamps: Iterable[tuple[str, Stamp]]) -> Stamps:
    """Without installed packages, of which each machine of a cluster may have its own copy."""
    return tuple(entry for entry in stamps if "/site-packages/" not in entry[0])


@dataclass(frozen=True)
class Version:
    id: str
    # How the files looked when they were hashed, so that a worker can tell that they have moved on.
    stamps: Stamps
    parts: Parts | None = None
    # By each source of data that is in a bucket. None where nobody has looked.
    listings: dict[str, Listing] | None = None

    def changed_file(self) -> str | None:
        return next((path for path, seen in self.stamps if stamp(path) != seen), None)


class Versioner:
    """Remembers digests in a file, so that large data is read once and not at every start."""

    def __init__(self, memory: Path, listing_of: Callable[[str], Listing] = lambda _: ()) -> None:
        self._memory, self._listing_of = memory, listing_of
        self._digests: dict[str, list] = {}
        with suppress(OSError, ValueError, TypeError):
            self._digests = dict(json.loads(memory.read_bytes()))

    def version(self, job: Job, config: Config) -> Version:
        whole = self._hashed(job, config)
        return replace(whole, parts=self._parts(job, config)) if isinstance(job, DatasetJob) else whole

    def _parts(self, job: DatasetJob, config: Config) -> Parts:
        def hashed(start: Job, **keys: object) -> str:
            return self._hashed(start.model_copy(update=keys), config).id

        entries, bare = job.metric_entries, DatasetJob.model_construct()
        # That metric turns CTC on for the other text metrics too.
        implies_ctc = any(entry.name == "label_error_rate" for entry in entries) and job.ctc is None
        return Parts(
            shared=hashed(job, data={}, metrics=[], predictions=False, ctc=True if implies_ctc else job.ctc),
            sets={name: hashed(bare, data={"default": source}) for name, source in job.data.items()},
            metrics={
                entry.stored_name: hashed(bare, metrics=[{"name": entry.name, **entry.arguments}]) for entry in entries
            },
            functions=[entry.stored_name for entry in entries if is_reference(entry.name)],
            saves_predictions=job.predictions,
        )

    def _hashed(self, job: Job, config: Config) -> Version:
        stamps, known = _named_stamps(job, config), dict(self._digests)
        folders = [f"{folder}/" for folder in _data_folders(job, config.base)]
        contents = [(_role(path, folders), self._digest(Path(path), seen)) for path, seen in stamps]
        listings = {url: self._listing_of(url) for url in filter(is_url, job.data_patterns)}
        for url, listing in listings.items():
            contents += [(_role(name, [f"{shown(url)}/"]), token) for name, token in listing or [(url, "missing")]]
        imported = _imported_stamps(job, config.base)
        id_ = self._with_imports(_hash([job.scoring_keys(), contents]), imported)
        if self._digests != known:
            with suppress(OSError):
                write_atomically(self._memory, json.dumps(self._digests).encode())
        return Version(id_, own_files(stamps + imported), listings=listings)

    def _with_imports(self, id_: str, imported: Stamps) -> str:
        """They count once they differ from when the version was first met, so the hashes of earlier releases hold."""
        now = sorted(self._digest(Path(path), seen) for path, seen in imported)
        first = self._digests.setdefault(f"imported by {id_}", now) if now else now
        return id_ if now == first else _hash([id_, now])

    def _digest(self, path: Path, seen: Stamp) -> str:
        if seen is None:
            return "missing"
        known = self._digests.get(str(path))
        if known is None or tuple(known[0]) != seen:
            try:
                known = self._digests[str(path)] = [seen, _content_digest(path)]
            except OSError:
                return "unreadable"
        return known[1]


def _hash(parts: list) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def _role(path: str, data_folders: list[str]) -> str:
    """A file's name. In a folder of data, where it lies is its label."""
    inside = (path.removeprefix(folder) for folder in data_folders if path.startswith(folder))
    return next(inside, os.path.basename(path))


def _content_digest(path: Path) -> str:
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError, RecursionError):
            return xxhash.xxh3_128_hexdigest(ast.unparse(ast.parse(path.read_bytes())).encode())
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
