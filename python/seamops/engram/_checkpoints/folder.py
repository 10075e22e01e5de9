"""A checkpoint's folder: a subfolder for each save, the manifest that lists them, and a lock.

A save fills a new subfolder, and only then replaces the manifest. Its files' names start with a
random id, and a file is removed only by an id that this folder's manifest or lock file recorded.
"""

import contextlib
import errno
import fcntl
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from seamops.engram._checkpoints import sealed
from seamops.engram._checkpoints.format2 import INDEX
from seamops.engram._checkpoints.names import listed

MANIFEST = "manifest.json"
LOCK = ".seamops-lock"
# In place of an id, for a save of format 1.
FORMAT_1 = "distcp"

_MOST_MANIFEST_BYTES = 2**25
_SUBFOLDER = re.compile(r"save-([0-9]+)")
_NOTE = re.compile(r"^(save-[0-9]+) (\w+)$", re.MULTILINE)

# The manifest's entry for a save: its subfolder's "name", its "id", and in format 1 its "extra".
Entry = dict[str, Any]


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    """The finished saves in `folder`, oldest first. `load_checkpoint` takes any of them."""
    saves = read_manifest(Path(folder), "list_checkpoints")
    if not saves and (problem := unlisted(Path(folder))):
        warnings.warn(f"list_checkpoints: {problem}", stacklevel=2)
    return [Path(folder) / save["name"] for save in saves]


def unlisted(root: Path) -> str | None:
    """What to say of a folder with no manifest, if it has whole saves all the same."""
    notes = (root / LOCK).read_text(errors="replace") if os.access(root / LOCK, os.R_OK) else ""
    to_go = {name for name, _ in _NOTE.findall(notes)}
    # `Path.glob` would raise if a failed save's subfolder went meanwhile.
    indexes = glob.glob(f"save-*/*.{INDEX}", root_dir=root)
    if names := sorted({Path(index).parent.name for index in indexes} - to_go):
        return f"{root} has no {MANIFEST}, but it has {listed(names)}; load one by its own path"
    return None


def read_manifest(root: Path, caller: str) -> list[Entry]:
    path = root / MANIFEST
    if not path.exists():
        return []
    manifest = sealed.read(path, _MOST_MANIFEST_BYTES, caller)
    saves = [{"name": manifest.get("data"), "id": FORMAT_1, "extra": manifest.get("extra")}]
    if manifest["format_version"] != 1:
        saves = manifest["saves"]
    for save in saves:
        if not isinstance(save["name"], str) or not _SUBFOLDER.fullmatch(save["name"]):
            raise RuntimeError(f"{caller}: {path} names {save['name']!r}, which is not a save here")
    return saves


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Keeps a save from removing what is being read. `folder` may be one save's subfolder."""
    is_subfolder = _SUBFOLDER.fullmatch(folder.name) and not (folder / MANIFEST).exists()
    lock = (folder.parent if is_subfolder else folder) / LOCK
    with contextlib.ExitStack() as stack:
        if os.access(lock, os.R_OK):
            stack.enter_context(_locked(lock, "rb", fcntl.LOCK_SH))
        yield


class Draft:
    """A save from the making of its subfolder to its entry in the manifest."""

    def __init__(self, root: Path, save_id: str, cleanup: contextlib.ExitStack) -> None:
        """Waits for the folder. When `cleanup` closes, an unfinished save is removed."""
        root.mkdir(parents=True, exist_ok=True)
        self._root, self._id = root, save_id
        # The lock file also notes the saves that are to go, in case of a crash before they do.
        self._notes = cleanup.enter_context(_locked(root / LOCK, "a+b", fcntl.LOCK_EX))
        self._earlier = read_manifest(root, "save_checkpoint")
        self._remove_noted(self._earlier)
        names = [*os.listdir(root), *(save["name"] for save in self._earlier)]
        numbers = [int(match[1]) for name in names if (match := _SUBFOLDER.fullmatch(name))]
        self.name = f"save-{max(numbers, default=0) + 1}"
        (root / self.name).mkdir()
        cleanup.callback(self._remove_if_unfinished)
        self._note([{"name": self.name, "id": save_id}])

    def commit(self, extra: Any, keep: int | None) -> None:
        saves = [save for save in self._earlier if (self._root / save["name"]).exists()]
        saves.append({"name": self.name, "id": self._id})
        kept = saves if keep is None else saves[-keep:]
        draft = self._root / self.name / f"{self._id}.{MANIFEST}"
        sealed.write(
            draft, {"data": self.name, "extra": extra, "saves": kept}, _MOST_MANIFEST_BYTES
        )
        _flush(draft.parent)
        self._note(saves[: -len(kept)])
        draft.replace(self._root / MANIFEST)
        _flush(self._root)
        self._remove_noted(kept)

    def _note(self, saves: list[Entry]) -> None:
        self._notes.write("".join(f"\n{save['name']} {save['id']}\n" for save in saves).encode())

    def _remove_noted(self, kept: list[Entry]) -> None:
        self._notes.seek(0)
        noted = set(_NOTE.findall(self._notes.read().decode(errors="replace")))
        noted -= {(save["name"], save["id"]) for save in kept}
        gone = [_remove(self._root / name, save_id) for name, save_id in noted]
        if all(gone):
            self._notes.truncate(0)

    def _remove_if_unfinished(self) -> None:
        # The manifest decides, since an error may come after it was replaced.
        if all(save["id"] != self._id for save in read_manifest(self._root, "save_checkpoint")):
            _remove(self._root / self.name, self._id)


def _remove(subfolder: Path, save_id: str) -> bool:
    """Removes one save's files, and the subfolder if it has no others. False if a file stays."""
    if subfolder.is_symlink():
        return True
    patterns = [".metadata", "__*.distcp"] if save_id == FORMAT_1 else [f"{save_id}.*"]
    try:
        for path in [path for pattern in patterns for path in subfolder.glob(pattern)]:
            path.unlink()
    except OSError as error:
        warnings.warn(f"save_checkpoint: cannot remove {subfolder}: {error}", stacklevel=2)
        return False
    with contextlib.suppress(OSError):
        subfolder.rmdir()
    return True


@contextlib.contextmanager
def _locked(path: Path, mode: str, kind: int) -> Iterator[IO[bytes]]:
    with path.open(mode, buffering=0) as file, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file, kind)
            # Closing would not release it while a child forked meanwhile lives, as a DataLoader's.
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warnings.warn(
                f"the file system of {path.parent} has no locks, so only one job at a time may "
                "use that checkpoint",
                stacklevel=2,
            )
        yield file


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
