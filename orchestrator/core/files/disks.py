"""Which disks several machines share, and where this machine has one of its own."""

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
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def network_file_system(path: Path) -> str | None:
    """Its type, if the path is sure to lie on one."""
    return kind if (kind := _file_system(path)) in _SHARED else None


def may_be_shared(path: Path) -> bool:
    kind = _file_system(path)
    return kind in _SHARED or (kind.startswith("fuse") and kind not in _LOCAL_FUSE)


def local_folder_for(root: Path) -> Path:
    """For a state directory on a shared disk. On clusters, TMPDIR is often shared too."""
    places = [Path(each) for each in (tempfile.gettempdir(), *_LOCAL_PLACES)]
    place = next((each for each in places if not may_be_shared(each) and os.access(each, os.W_OK)), places[0])
    return place / f"orchestrator-{os.getuid()}-{zlib.crc32(os.fsencode(os.path.realpath(root))):08x}"
