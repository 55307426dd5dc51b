"""`kit show`, `kit logs` and shell completion."""

import json
import os
import subprocess
import sys

from kit_console.cli.completion import complete_references
from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.job_control import format_reference, get_latest_job
from tests.support.system_harness import BlockingScript

KIT_COMMAND = (sys.executable, "-m", "kit_console")
TEXT_WITH_CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[red]x[/red]\rOver"


def test_show_and_logs_print_history_and_escape_control_characters(system, run_kit):
    system.role_scripts["documenter"] = lambda conversation: select_next_reply(
        conversation, call_tool("shell", command="seq 1000 1100"), reply_with_text(TEXT_WITH_CONTROL_SEQUENCES)
    )
    merge_request = system.open_merge_request(["kit::task"], title="Draft: [bold]A task $(id)")
    merge_request.post_note("@kit-documenter hello")
    system.drain_queue()

    assert "Waits for a person to merge" in run_kit("show").stdout
    assert "Finished lately" in run_kit("show", "group/project").stdout
    merge_request_output = run_kit("show", merge_request.get_json()["web_url"]).stdout
    for expected_text in ("[bold]A task", "approved, cycle 1 of 5", "review: passed", "tester"):
        assert expected_text in merge_request_output
    job_output = run_kit("show", get_latest_job(system, "developer")["id"]).stdout
    assert "asked for review" in job_output
    assert "passed" in job_output.partition("Flow")[2]
    assert run_kit("show", format_reference(merge_request), "--json").json["merge_request"]["status"] == "approved"

    job_id = get_latest_job(system, "documenter")["id"]
    log_output = run_kit("logs", job_id).stdout
    assert "[red]x[/red]" in log_output
    assert not set(log_output) & set("\x1b\x07\x9b\u202e\r")
    assert "1050" not in log_output
    assert "1050" in run_kit("logs", job_id, "--full").stdout
    assert run_kit("logs", job_id, "--tail", 1, "--json").json["text"] == TEXT_WITH_CONTROL_SEQUENCES
    assert complete_references("group/project!") == [(format_reference(merge_request), "bold A task id")]
    assert str(job_id) in dict(complete_references(""))


def test_follow_prints_every_entry_and_exits_when_job_ends(system):
    system.role_scripts["tester"] = blocking_script = BlockingScript()
    system.open_merge_request().post_note("@kit-tester hello")
    with blocking_script:
        job_id = str(get_latest_job(system, "tester")["id"])
        logs_process, show_process = (
            subprocess.Popen([*KIT_COMMAND, command, job_id, "--follow", "--json"], stdout=subprocess.PIPE, text=True)
            for command in ("logs", "show")
        )
        first_entry = json.loads(logs_process.stdout.readline())
        assert json.loads(show_process.stdout.readline())["state"] == "running"
    with logs_process, show_process:
        entries = [first_entry, *map(json.loads, logs_process.stdout)]
        assert json.loads(show_process.stdout.readlines()[-1])["state"] == "done"

    stored_ids = [row["id"] for row in system.execute_sql("SELECT id FROM transcript ORDER BY id")]
    assert [entry["id"] for entry in entries] == stored_ids
    assert entries[-1]["text"] == "The tester answers."
    assert logs_process.returncode == 0
    assert show_process.returncode == 0


def test_building_cli_imports_no_slow_library():
    script = (
        "import sys; from kit_console.cli.main import build_cli_app; build_cli_app(); "
        "assert not {'sqlalchemy', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_completion_without_database_prints_nothing(tmp_path):
    environment = {
        "PATH": os.environ["PATH"],
        "KIT_DATA_DIR": str(tmp_path),
        "_KIT_COMPLETE": "complete_bash",
        "COMP_WORDS": "kit show gr",
        "COMP_CWORD": "2",
    }
    process = subprocess.run(KIT_COMMAND, env=environment, capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stdout.strip() == ""
    assert process.stderr == ""
