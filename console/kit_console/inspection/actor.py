"""Identifies the user of the command line in recorded events."""

import getpass
import os


def get_cli_actor() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except KeyError, OSError:  # a container's user id may have no name
        return f"user {os.getuid()} (command line)"
