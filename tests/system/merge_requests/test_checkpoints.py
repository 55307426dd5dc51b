"""A job resumes from its checkpoint on a host that has none of its commits."""

import shutil

from kit_core.errors import TransientError
from kit_core.git import history
from kit_simulator.model import call_tool, reply_with_error, select_next_reply
from kit_worker.flows import engine
from kit_worker.flows.step_results import record_step_result
from tests.support.merge_request_scenarios import DEVELOPING_LABELS, build_script
from tests.support.system_harness import call_git_commit, call_set_status


def test_job_resumes_on_another_host_after_amend(system, monkeypatch):
    amend_call = call_tool("shell", command="echo fixed > src/a && git commit -a --amend -m Work")
    build_heads = []

    def commit_then_amend(conversation):
        git_call = amend_call if conversation.prompts[1:] else call_git_commit("src/a", "BUG")
        return select_next_reply(conversation, git_call, call_set_status("review"))

    async def fail_second_build(context, key, result, **options):
        if result.stage == "build":
            build_heads.append(result.head)
            if len(build_heads) == 2:
                raise TransientError("The attempt ends before the step is recorded", retry_after=100)
        await record_step_result(context, key, result, **options)

    system.role_scripts["developer"] = commit_then_amend
    monkeypatch.setattr(engine, "record_step_result", fail_second_build)
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    shutil.rmtree(system.installation.dependencies.data_dir / "repositories")
    history._output_cache.clear()
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.read_file("src/a") == "fixed\n"


def test_commit_before_outage_is_restored_on_worker_without_checkout(create_system, monkeypatch, tmp_path):
    system = create_system(start=False)
    system.role_scripts["developer"] = build_script(
        call_git_commit("src/early"), reply_with_error(429, retry_after=100)
    )
    with system.run_services():
        mr = system.open_merge_request(DEVELOPING_LABELS)
        system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    monkeypatch.setenv("KIT_DATA_DIR", str(tmp_path / "other_host"))
    system.role_scripts["developer"] = lambda _: call_set_status("review")
    with system.run_services():
        assert mr.status == "approved"
        assert mr.read_file("src/early")
