"""A job's version: a hash of everything that its scores depend on."""

import ast
import glob
import json
import os
import re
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

# A trainer that maps over a saved dataset leaves these in its folder.
_CACHED_BY_DATASETS = re.compile(r"cache-[\w-]+\.arrow|tmp\w{8}")
# A file's size, modification time and change time, or None if it is missing.
Stamp = tuple[int, int, int] | None
Stamps = tuple[tuple[str, Stamp], ...]
# The objects of some data in a bucket, each with its address and a token that tells its version.
Listing = tuple[tuple[str, str], ...]


def stamp(path: str | Path) -> Stamp:
    """Returns a file's size and times, which show cheaply whether it has changed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def expand(pattern: str, base: Path) -> list[Path]:
    """Returns the sorted paths that a glob matches, or the one path that a plain pattern names.

    A path that exists as typed is not a glob, and neither is any leading part of it that exists.
    """
    literal = absolute(pattern, base)
    if not glob.has_magic(pattern) or os.path.exists(literal):
        return [literal]
    root = next(parent for parent in literal.parents if os.path.exists(parent))
    matches = glob.glob(str(literal.relative_to(root)), root_dir=root, recursive=True)
    return sorted(root / match for match in matches)


def _files_in(folder: Path, *, enter_links: bool = False) -> list[Path]:
    """Lists the files below a folder in sorted order, apart from those in hidden folders and `__pycache__`.

    `enter_links` also follows the links directly inside it, since a class's folder of images may be one.
    """
    files: list[Path] = []
    if enter_links:
        with suppress(OSError):
            links = [path for path in folder.iterdir() if path.is_symlink()]
            files += [file for link in links for file in _files_in(link)]
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        files += [Path(parent, name) for name in names]
    return sorted(files)


def _data_folders(job: Job, base: Path) -> list[Path]:
    """Lists those of a job's sources of data that are folders."""
    paths = (absolute(pattern, base) for pattern in job.data_patterns)
    return [path for path in paths if os.path.isdir(path)]


def _source_files(job: Job, base: Path) -> list[Path]:
    """Lists the files of the functions and modules that a job names, as far as they can be found."""
    files = (source_file(module_of(name), base) for name in job.code)
    return [file for file in files if file is not None]


def _script_files(job: Job, base: Path) -> list[Path]:
    return [absolute(script, base) for script in job.scripts]


def _named_files(job: Job, base: Path) -> list[Path]:
    """Lists the local files that a job names.

    Their order is part of the hash. It does not follow the config's, but tells which file has which role.
    """
    files = _source_files(job, base)
    for pattern in filterfalse(is_url, (*job.data_patterns, *job.depends_on, *job.other_files)):
        for path in expand(pattern, base):
            if os.path.isdir(path):
                is_data = pattern in job.data_patterns
                inside = _files_in(path, enter_links=is_data)
                files += [file for file in inside if not (is_data and _CACHED_BY_DATASETS.fullmatch(file.name))]
            else:
                files.append(path)
    return files + _script_files(job, base)


def _imported_stamps(job: Job, base: Path) -> Stamps:
    """Stamps the project's files that a job's code and scripts import."""
    files = imported_files(_source_files(job, base), base)
    files += imported_files(_script_files(job, base), base, are_run=True)
    return tuple((str(path), stamp(path)) for path in files)


def stamps_of(job: Job, config: Config) -> Stamps:
    """Stamps every local file that a job's scores depend on."""
    return _named_stamps(job, config) + _imported_stamps(job, config.base)


def _named_stamps(job: Job, config: Config) -> Stamps:
    """Stamps the files that a job names, apart from the database and those in the state directory."""
    database = str(config.state.database)
    state_prefixes = (f"{config.state.root}/", f"{database}-")
    paths = (path for path in map(str, _named_files(job, config.base)) if path != database)
    return tuple((path, stamp(path)) for path in paths if not path.startswith(state_prefixes))


def without_packages(stamps: Iterable[tuple[str, Stamp]]) -> Stamps:
    """Drops the stamps of installed packages, of which each machine of a cluster may have its own copy."""
    return tuple((path, seen) for path, seen in stamps if "/site-packages/" not in path)


@dataclass(frozen=True)
class Version:
    """One version of a job: its hash, and what is needed to tell whether that still holds."""

    id: str
    # How the files looked when they were hashed, so that a worker can tell that they have changed.
    stamps: Stamps
    parts: Parts | None = None
    # The objects of each source of data that is in a bucket. It is None where nobody has looked.
    listings: dict[str, Listing] | None = None

    def changed_file(self) -> str | None:
        """Returns the first file that has changed since it was hashed, if any has."""
        return next((path for path, seen in self.stamps if stamp(path) != seen), None)


class Versioner:
    """Works out job versions. It remembers digests in a file, so that large data is not read at every start."""

    def __init__(self, memory: Path, listing_of: Callable[[str], Listing] = lambda _: ()) -> None:
        self._memory = memory
        self._listing_of = listing_of
        # A file's path maps to its stamp and digest. "imported by ID" maps to the digests of that version's imports.
        self._digests: dict[str, list] = {}
        with suppress(OSError, ValueError, TypeError):
            self._digests = dict(json.loads(memory.read_bytes()))

    def version(self, job: Job, config: Config) -> Version:
        """Returns a job's version as its keys and files are at present. A `dataset` job's has its parts too."""
        whole = self._hashed(job, config)
        if isinstance(job, DatasetJob):
            return replace(whole, parts=self._parts(job, config))
        return whole

    def _parts(self, job: DatasetJob, config: Config) -> Parts:
        """Hashes each set and each metric as a job that has nothing else, and what remains without them."""

        def hashed(start: Job, **keys: object) -> str:
            return self._hashed(start.model_copy(update=keys), config).id

        entries = job.metric_entries
        bare = DatasetJob.model_construct()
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
        """Hashes a job's scoring keys with the content of its files, and stores any new digests."""
        stamps = _named_stamps(job, config)
        digests_before = dict(self._digests)
        folders = [f"{folder}/" for folder in _data_folders(job, config.base)]
        contents = [(_role(path, folders), self._digest(Path(path), seen)) for path, seen in stamps]
        listings = {url: self._listing_of(url) for url in filter(is_url, job.data_patterns)}
        for url, listing in listings.items():
            objects = listing or [(url, "missing")]
            contents += [(_role(name, [f"{shown(url)}/"]), token) for name, token in objects]
        imported = _imported_stamps(job, config.base)
        id_ = self._with_imports(_hash([job.scoring_keys(), contents]), imported)
        if self._digests != digests_before:
            with suppress(OSError):
                write_atomically(self._memory, json.dumps(self._digests).encode())
        return Version(id_, without_packages(stamps + imported), listings=listings)

    def _with_imports(self, id_: str, imported: Stamps) -> str:
        """Returns a version's id with its imported files taken into account.

        They count only once they differ from when the version was first met, so the hashes of earlier releases hold.
        """
        digests = sorted(self._digest(Path(path), seen) for path, seen in imported)
        if not digests:
            return id_
        first_digests = self._digests.setdefault(f"imported by {id_}", digests)
        return id_ if digests == first_digests else _hash([id_, digests])

    def _digest(self, path: Path, seen: Stamp) -> str:
        """Returns the digest of a file's content. The file is read only if its stamp is not the remembered one."""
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
    """Returns the name under which a file enters the hash.

    That is its base name, except in a folder of data. There it is its path in that folder, which gives its label.
    """
    inside = (path.removeprefix(folder) for folder in data_folders if path.startswith(folder))
    return next(inside, os.path.basename(path))


def _content_digest(path: Path) -> str:
    """Hashes a file. Python is hashed as its syntax tree, so that comments and layout make no new version."""
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError, RecursionError):
            normalised = ast.unparse(ast.parse(path.read_bytes()))
            return xxhash.xxh3_128_hexdigest(normalised.encode())
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
