"""A project with issues disabled receives escalations as commit comments."""


def test_broken_default_branch_is_reported_once_on_its_commit(system):
    system.api.put(f"/projects/{system.project.id}", json={"issues_enabled": False}).raise_for_status()
    system.installation.dependencies.invalidate_cache(system.project.id)
    system.commit_config("docs: 'off'")
    for index in range(2):
        system.commit_to_default_branch({"src/a": str(index)})
        system.gitlab.add_pipeline(system.project, "main", jobs={"unit": "failed"})
        system.drain_queue()
    [comment] = system.project.commit_comments
    assert "main is broken" in comment.body
