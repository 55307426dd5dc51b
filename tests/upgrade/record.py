"""Runs the scenario with the code of this working tree, and saves the result as `releases/<version>`.

    .venv/bin/pytest tests/upgrade/record.py

Run it once for each release, on the released commit. To record an older release again with a larger scenario, copy
this directory into a checkout of that release, and run it with that checkout's `.venv`.
"""

import getpass
import json
import re
import socket
import sys
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.upgrade import database, gitlab_state
from tests.upgrade.commands import CommandRunner, list_commands
from tests.upgrade.installation import Installation
from tests.upgrade.recording import Recording
from tests.upgrade.scenario import RECORDING_SETTINGS, SETTINGS, START_TIME, Scenario

DAY_SECONDS = 86_400


def normalize_dump(dump, real_start_time, stopped_at, model_url):
    """Replace the host name, `model_url` in sessions, and the times that come from the clock of Postgres.

    Those times become `stopped_at`, so every lease has expired when the recording is restored.
    """

    def is_real_time(timestamp):
        return real_start_time <= timestamp <= time.time() + DAY_SECONDS

    def replace_timestamp(match):
        return f"'{stopped_at}'" if is_real_time(datetime.fromisoformat(match[1]).timestamp()) else match[0]

    def replace_epoch(match):
        return str(stopped_at.timestamp()) if is_real_time(float(match[0])) else match[0]

    dump = re.sub(r"'(\d{4}-\d\d-\d\d [\d:.]+\+00)'", replace_timestamp, dump)
    dump = re.sub(r"\b\d{10}\.\d+\b", replace_epoch, dump)
    dump = dump.replace(model_url.encode().hex(), b"https://model.example.com".hex())
    return re.sub(rf"'{re.escape(socket.gethostname())}:\d+:", "'worker:1:", dump)


def list_local_names(text, installation):
    """Return the paths, addresses and credentials of this machine that `text` contains, also as hexadecimal bytes."""
    names = [str(installation.directory), str(Path(__file__).parents[2]), sys.base_prefix, "127.0.0.1"]
    names += [f"{socket.gethostname()}:", f"{getpass.getuser()} (", installation.bot.token]
    return [name for name in names if name in text or name.encode().hex() in text]


def record_state(recording, directory, database_url):
    """Run the scenario and write all files but the outputs. Returns the names of this machine that they contain."""
    real_start_time = time.time()
    with Installation(directory, database_url, START_TIME, SETTINGS | RECORDING_SETTINGS) as installation:
        scenario = Scenario(installation)
        scenario.run_scenario()
        stopped_at = datetime.fromtimestamp(int(installation.clock.get_time().timestamp()) + 1, UTC)
        projects = scenario.projects.values()
        dump, model_url = database.dump_database(database_url), installation.environment["ANTHROPIC_BASE_URL"]
        files = {
            "database.sql": normalize_dump(dump, real_start_time, stopped_at, model_url),
            "gitlab.json": format_json([gitlab_state.export_project(project) for project in projects]),
            "repositories.json": format_json(
                {project.path: gitlab_state.export_repository(project) for project in projects}
            ),
        }
    manifest = {
        "stopped_at": stopped_at.isoformat(),
        "settings": SETTINGS,
        "job_ids": scenario.job_ids,
        "metrics": scenario.metrics,
    }
    recording.directory.mkdir(parents=True, exist_ok=True)
    (recording.directory / "manifest.json").write_text(format_json(manifest))
    for name, text in files.items():
        recording.write_file(name, text)
    return list_local_names("\n".join(files.values()), installation)


def format_json(value):
    return json.dumps(value, indent=1, ensure_ascii=False) + "\n"


@pytest.mark.timeout(1800)
def test_record_state(tmp_path, create_database):
    with create_database() as database_url:
        local_names = record_state(Recording(version("kit-agency")), tmp_path, database_url)
    assert local_names == []


def test_record_outputs(tmp_path, create_database):
    recording = Recording(version("kit-agency"))
    with create_database(migrated=False) as database_url:
        database.restore_database(database_url, recording.read_file("database.sql"))
        runner = CommandRunner(recording, tmp_path, database_url)
        text = format_json({command: runner.run_command(command) for command in list_commands(recording, runner)})
    recording.write_file("outputs.json", text)
    assert str(tmp_path) not in text
