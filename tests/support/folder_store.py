"""An object store in a local folder, as the fsspec protocol `bucket://<absolute path>`.

As in S3, an object appears whole and cannot be appended to. A file named `hang`, `fail` or `keep` in
the folder `$BUCKET_SWITCHES` makes every write hang, every write fail, or every deletion fail.
"""

import io
import os
import time
from pathlib import Path

from fsspec import AbstractFileSystem


def _switched(name):
    return "BUCKET_SWITCHES" in os.environ and Path(os.environ["BUCKET_SWITCHES"], name).exists()


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    def __exit__(self, *error):
        while _switched("hang"):
            time.sleep(0.05)
        if _switched("fail"):
            raise ConnectionError("503 Slow Down")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f".{self.path.name}")
        partial.write_bytes(self.getvalue())
        partial.rename(self.path)


class FolderStore(AbstractFileSystem):
    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return "/" + str(path).removeprefix("bucket://").rpartition("@")[2].strip("/")

    def ls(self, path, detail=True, **options):
        path = Path(self._strip_protocol(path))
        found = [path] if path.is_file() else [each for each in path.iterdir() if each.name[0] != "."]
        if not detail:
            return [str(each) for each in found]
        return [
            {"name": str(each), "type": "directory" if each.is_dir() else "file", "size": 0} for each in found
        ]

    def _open(self, path, mode="rb", **options):
        return {"rb": lambda path: Path(path).open("rb"), "wb": _Upload}[mode](path)

    def _rm(self, path):
        if _switched("keep"):
            raise PermissionError(path)
        Path(path).unlink()
