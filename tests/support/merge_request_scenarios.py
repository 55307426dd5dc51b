"""Setup steps and role scripts that the system tests of merge requests share."""

import subprocess

from kit_simulator.model import call_tool, select_next_reply
from tests.support.system_harness import BlockingScript, respond_with_approval

DEVELOPING_LABELS = ("kit::task", "status::developing")
REVIEW_LABELS = ("kit::task", "status::review")
NO_AUTOMATION_CONFIG = "docs: 'off', healing: { enabled: false }"
# The test passes with either of the files `a` and `b`, and fails with both.
TRAIN_CONFIG = "train: ['task'], docs: 'off', test: '! test -f a -a -f b'"


def build_script(*replies):
    """Return a role script that sends `replies` in order, in each turn."""
    return lambda conversation: select_next_reply(conversation, *replies)


def ask_question(_conversation):
    """Ask a user a question. As a role script, this keeps the merge request in the role's status."""
    return call_tool("ask_human", question="What now?")


def block_role(system, role, script=respond_with_approval):
    """Install `script` for `role` in a `BlockingScript`, and return that."""
    system.role_scripts[role] = blocking_script = BlockingScript(script)
    return blocking_script


def send_project_request(system, method, path="", **body):
    return system.api.request(method, f"/projects/{system.project.id}{path}", json=body).raise_for_status()


def update_project_settings(system, **settings):
    send_project_request(system, "PUT", **settings)
    system.installation.dependencies.invalidate_cache(system.project.id)


def require_pipelines(system):
    update_project_settings(system, only_allow_merge_if_pipeline_succeeds=True)


def allow_bot_to_merge(system, *, can_push=False):
    """Let Developers, such as the bot, merge into `main`, and push to it if `can_push`."""
    system.api.delete(f"/projects/{system.project.id}/protected_branches/main").raise_for_status()
    access_levels = {"push_access_level": 30 if can_push else 40, "merge_access_level": 30}
    send_project_request(system, "POST", "/protected_branches", name="main", **access_levels)


def open_with_blocked_developer(system, **fields):
    """Open a merge request in `developing`. Returns it and the developer's `BlockingScript`."""
    developer_turn = block_role(system, "developer")
    return system.open_merge_request(DEVELOPING_LABELS, **fields), developer_turn


def open_with_blocked_tester(system, config, **fields):
    """Commit `config` and open a merge request in `review`. Returns it and the tester's `BlockingScript`."""
    system.commit_config(config)
    tester_turn = block_role(system, "tester")
    return system.open_merge_request(REVIEW_LABELS, **fields), tester_turn


def open_mergeable_with_blocked_tester(system, config=TRAIN_CONFIG):
    """Like `open_with_blocked_tester`, for a change that adds the file `a`, which the bot may merge.

    The developer makes no repair.
    """
    allow_bot_to_merge(system)
    system.role_scripts["developer"] = ask_question
    return open_with_blocked_tester(system, config, files={"a": "x"})


def run_in_user_clone(system, directory, script):
    """Clone the project into `directory` as the maintainer, and run the shell `script` in the clone."""
    url = system.gitlab.clone_url(system.project, system.maintainer)
    setup = f"git clone -q {url} clone && cd clone && git config user.name M && git config user.email m@example.com"
    subprocess.run(["bash", "-ec", f"{setup}\n{script}"], cwd=directory, check=True, capture_output=True)
