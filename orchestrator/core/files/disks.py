"""Tells which disks several machines share, and finds a folder on one that is this machine's own."""

import os
import tempfile
import zlib
from pathlib import Path

_SHARED = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"}
_SHARED |= {"fuse.sshfs", "fuse.glusterfs", "fuse.gcsfuse", "fuse.s3fs", "fuse.ceph-fuse"}
# Any other FUSE mount may have a server behind it.
_LOCAL_FUSE = {"fuseblk", "fuse.fuse-overlayfs", "fuse.mergerfs", "fuse.gocryptfs", "fuse.encfs", "fuse.shfs"}
_LOCAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")


def _file_system(path: Path) -> str:
    """Returns the type of the file system that a path lies on, or "" if no mount holds it."""
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not mounts:
        return ""
    # Of two mounts at the same point, the later one hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype


def network_file_system(path: Path) -> str | None:
    """Returns the type of the network file system that a path lies on, or None unless it is sure to lie on one."""
    kind = _file_system(path)
    return kind if kind in _SHARED else None


def may_be_shared(path: Path) -> bool:
    """Returns whether other machines may see the disk that a path lies on."""
    kind = _file_system(path)
    return kind in _SHARED or (kind.startswith("fuse") and kind not in _LOCAL_FUSE)


def local_folder_for(root: Path) -> Path:
    """Chooses a folder on a local disk for the working files of a state directory that is on a shared one."""
    # On clusters, TMPDIR is often shared too.
    places = [Path(name) for name in (tempfile.gettempdir(), *_LOCAL_PLACES)]
    usable = (place for place in places if not may_be_shared(place) and os.access(place, os.W_OK))
    parent = next(usable, places[0])
    checksum = zlib.crc32(os.fsencode(os.path.realpath(root)))
    return parent / f"orchestrator-{os.getuid()}-{checksum:08x}"
