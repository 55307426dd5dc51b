"""The files of one release under `releases/<version>`. Read them with `zcat` and `zgrep`."""

import gzip
import json
from datetime import datetime
from functools import cached_property
from pathlib import Path

from tests.upgrade import gitlab_state

RELEASES_DIRECTORY = Path(__file__).parent / "releases"


class Recording:
    def __init__(self, version):
        self.version, self.directory = version, RELEASES_DIRECTORY / version

    @cached_property
    def manifest(self):
        """`stopped_at`, the operator's `settings`, the `job_ids` of some cases, and the `metrics`."""
        return json.loads((self.directory / "manifest.json").read_text())

    @cached_property
    def outputs(self):
        """The result of each command, in the order in which they ran."""
        return self.read_json("outputs")

    @property
    def stopped_at(self):
        return datetime.fromisoformat(self.manifest["stopped_at"])

    def read_file(self, name):
        return gzip.decompress((self.directory / f"{name}.gz").read_bytes()).decode()

    def write_file(self, name, text):
        (self.directory / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))

    def read_json(self, name):
        return json.loads(self.read_file(f"{name}.json"))

    def restore_gitlab(self, installation, paths=None):
        """Create the recorded projects with their webhooks. With `paths`, the other projects stay empty."""
        repositories = self.read_json("repositories")
        for state in self.read_json("gitlab"):  # in the order of their ids
            path = state["path_with_namespace"]
            project = installation.add_project(path)
            if paths is None or path in paths:
                gitlab_state.import_project(project, state, repositories[path])
                installation.add_webhook(project)


def list_recordings():
    return [Recording(manifest.parent.name) for manifest in sorted(RELEASES_DIRECTORY.glob("*/manifest.json"))]
