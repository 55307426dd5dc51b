"""Flows that a user starts with `kit run`, and the project tools that they call."""

import json
import subprocess

import pytest

from kit_core.domain.reasons import ReasonCode
from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.automation import (
    build_automation_files,
    invoke_cli,
    invoke_cli_json,
    list_escalation_titles,
    list_failed_jobs,
    list_merge_requests,
)
from tests.support.job_control import wait_until
from tests.support.system_harness import call_git_commit, respond_with_approval

NUMBER_SCHEMA = "{ type: 'object', required: ['n'], properties: { n: { type: 'integer' } } }"
TOOLS_CONFIG = f"""tools: {{
  double: {{
    description: "Doubles n.", command: ["sh", "double.sh"], input: {NUMBER_SCHEMA}, output: {NUMBER_SCHEMA},
  }},
  send: {{ description: "Sends.", command: ["sh", "send.sh"], output: {NUMBER_SCHEMA}, writes: true }},
  late: {{ description: "Sends slowly.", command: ["sleep", "600"], writes: true, timeoutSeconds: 1 }},
}}"""
FLOW_SOURCES = {
    "twice": f"input: {NUMBER_SCHEMA}\n"
    "stages: [{ name: a, action: { tool: double } }, { name: b, action: { tool: double } }]",
    "notify": "stages: [{ name: send, action: { tool: send } }, { name: after, action: { tool: double } }]",
    "slow": "stages: [{ name: send, action: { tool: late } }]",
    "unrunnable": "stages: [{ name: a, action: { tool: send } }, { name: b, action: { exec: [no-such-program] } },"
    " { name: c, action: agent, model: openai/gpt-5 }]",
    "write": "stages: [{ name: write, action: agent }]",
    "stamp": "stages: [{ name: stamp, action: { exec: [sh, -c, 'date > stamp; git add -A; git commit -m Stamp'] },"
    " result_check: { builtin: commits } }, { name: check, action: { exec: ['false'] } }]",
}
OPTIONAL_STAGE_FLOW = "stages: [{ name: lint, action: { exec: ['false'] }, fail_action: continue }]"
PROJECT_FILES = {
    **build_automation_files(TOOLS_CONFIG),
    "double.sh": 'echo "{\\"n\\": $(( $(tr -cd 0-9) * 2 ))}"\n',
    # The first call in a checkout hangs, so that a test can interrupt it.
    "send.sh": "test -e .git/sent || { touch .git/sent; sleep 600; }; echo '{\"n\": 1}'\n",
    **{f".slopkit/flows/{name}.yaml": source for name, source in FLOW_SOURCES.items()},
}


@pytest.fixture
def write_json(tmp_path):
    """Return a function that writes a value to a JSON file with a byte order mark, and returns its path."""

    def write_json_file(value):
        path = tmp_path / "input.json"
        path.write_text(json.dumps(value), encoding="utf-8-sig")
        return path

    return write_json_file


def interrupt_send_tool(system, flow):
    """Start `flow`, stop the worker while the tool `send` runs, and return the job's id."""
    with system.run_services():
        job_id = invoke_cli_json("run", flow, "--no-wait")["job"]
        wait_until(lambda: any(system.installation.dependencies.data_dir.rglob(".git/sent")), timeout_seconds=120)
    return job_id


def drain_and_get_job(system, job_id):
    system.drain_queue()
    return system.execute_sql("SELECT state, reason, reason_code, result FROM jobs WHERE id = %s", job_id)[0]


def test_run_validates_prerequisites_and_pipes_tool_output(create_system, write_json, monkeypatch):
    system = create_system(PROJECT_FILES)
    assert invoke_cli_json("run", "twice", "--input", write_json({"n": 3}))["output"] == {"n": 12}
    exit_code, output = invoke_cli("run", "twice", "--input", write_json({"n": "3"}))
    assert exit_code == 2
    assert "does not fit its schema at $.n" in output
    assert invoke_cli("run", "twise") == (2, 'unknown flow "twise"; did you mean "twice"?')

    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    exit_code, output = invoke_cli("run", "unrunnable")
    assert exit_code == 2
    assert "needs OPENAI_API_KEY" in output
    assert "no-such-program is missing" in output
    assert system.execute_sql("SELECT key FROM steps WHERE key LIKE '%send'") == []
    assert list_failed_jobs(system) == []


def test_commits_of_passed_and_failed_runs_become_merge_requests(create_system, write_json):
    system = create_system(PROJECT_FILES)
    system.role_scripts["developer"] = lambda conversation: select_next_reply(
        conversation, call_tool("double", n=21), call_git_commit("answer.txt"), reply_with_text("Written.")
    )
    exit_code, output = invoke_cli("run", "write", "--input", write_json({"topic": "answers"}))
    system.drain_queue()
    assert exit_code == 0
    assert "Written." in output
    assert '"topic": "answers"' in system.list_turns()[0].prompt
    assert system.conversations[1].tool_calls[0].result == '{"n": 42}'

    exit_code, _ = invoke_cli("run", "stamp")
    system.drain_queue()
    assert exit_code == 1
    passed, failed = list_merge_requests(system)
    assert passed.status == "approved"
    assert passed.read_file("answer.txt")
    assert failed.status == "proposed"
    assert failed.read_file("stamp")
    assert "The run failed" in failed.get_json()["description"]
    assert list_failed_jobs(system) == []


def test_check_flow_runs_test_and_never_reports_skipped_test_as_passed(create_system):
    files = build_automation_files("test: 'test -e README.md'") | {".slopkit/flows/lint.yaml": OPTIONAL_STAGE_FLOW}
    system = create_system(files)
    assert invoke_cli_json("run", "check")["reason"] == "every stage passed"
    assert invoke_cli_json("run", "lint")["unverified"] == [
        "no test ran, since the run made no commit",
        "`lint` failed, which the flow allows",
    ]
    for config, expected in [("test: 'echo broken; false'", "exited with 1"), ("", "Every stage was skipped")]:
        system.commit_config(f"docs: 'off', {config}")
        system.drain_queue()
        exit_code, output = invoke_cli("run", "check")
        assert exit_code == 1
        assert expected in output


@pytest.mark.parametrize(
    ("resume_option", "expected_number"), [("--output", 10), pytest.param("--run-again", 2, marks=pytest.mark.slow)]
)
def test_interrupted_writing_tool_waits_for_user_decision(create_system, write_json, resume_option, expected_number):
    system = create_system(PROJECT_FILES, start=False)
    job_id = interrupt_send_tool(system, "notify")
    with system.run_services():
        job = drain_and_get_job(system, job_id)
        assert job["reason_code"] == ReasonCode.UNCERTAIN_EFFECT
        assert "whether the tool send took effect" in job["reason"]
        assert list_escalation_titles(system) == ["A run of `notify` waits for a person"]

        assert invoke_cli("resume", job_id)[0] == 2
        assert invoke_cli("resume", job_id, "--output", write_json({"n": "five"}))[0] == 2
        assert drain_and_get_job(system, job_id)["state"] == "parked"

        option_values = [write_json({"n": 5})] if resume_option == "--output" else []
        assert invoke_cli("resume", job_id, resume_option, *option_values)[0] == 0
        assert drain_and_get_job(system, job_id)["result"]["output"] == {"n": expected_number}


def test_agent_does_not_continue_past_interrupted_tool(create_system, write_json):
    system = create_system(PROJECT_FILES, start=False)
    system.role_scripts["developer"] = lambda conversation: (
        respond_with_approval(conversation) if "interrupted" in conversation.text else call_tool("send")
    )
    job_id = interrupt_send_tool(system, "write")
    with system.run_services():
        assert drain_and_get_job(system, job_id)["state"] == "parked"
        assert len(system.conversations) == 1
        invoke_cli("resume", job_id, "--output", write_json({"n": 5}))
        assert drain_and_get_job(system, job_id)["state"] == "done"


def test_timeout_of_writing_tool_is_uncertain_effect(create_system):
    create_system(PROJECT_FILES)
    exit_code, output = invoke_cli("run", "slow")
    assert exit_code == 1
    assert "whether the tool late took effect" in output


def test_tool_check_runs_tool_from_working_tree(tmp_path, write_json, monkeypatch):
    monkeypatch.setenv("KIT_DATA_DIR", str(tmp_path / "kit"))
    root = tmp_path / "repository"
    for path, text in PROJECT_FILES.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    script = "git init -q && git -c user.name=maintainer -c user.email=m@example.com commit -q --allow-empty -m Start"
    subprocess.run(["sh", "-c", script], cwd=root, check=True)
    monkeypatch.chdir(root)
    input_path = write_json({"n": 4})

    assert invoke_cli("tool", "check", "double", "--input", input_path) == (0, '{\n  "n": 8\n}\n')
    assert "The input of the tool double does not fit" in invoke_cli("tool", "check", "double")[1]
    (root / "double.sh").write_text("echo '{}'")
    assert "The output of the tool double" in invoke_cli("tool", "check", "double", "--input", input_path)[1]
    assert invoke_cli("tool", "check", "doubel") == (2, 'unknown tool "doubel"; did you mean "double"?')
