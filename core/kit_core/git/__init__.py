"""Git adapter: the worker's bare repository, to which no agent has write access, and its remote."""

from kit_core.git.process import GitError, OutputTooLargeError
from kit_core.git.remote import PushRejectedError, Remote, StaleRefError
from kit_core.git.repository import Repository
from kit_core.git.values import AUTHOR_EMAIL, AUTHOR_NAME, Change, Commit, GitFile, MergeResult

__all__ = [
    "AUTHOR_EMAIL",
    "AUTHOR_NAME",
    "Change",
    "Commit",
    "GitError",
    "GitFile",
    "MergeResult",
    "OutputTooLargeError",
    "PushRejectedError",
    "Remote",
    "Repository",
    "StaleRefError",
]
