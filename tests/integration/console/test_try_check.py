"""`kit try --check` runs the working tree's `setup`, `services` and `test` in a clean sandbox."""


def test_uncommitted_changes_are_checked_and_clone_is_unchanged(local_clone):
    local_clone.commit_files({".gitignore": ".env\n", "gone": "x"})
    local_clone.write_config("""
        setup: "echo made > made",
        services: { database: { command: "touch /tmp/open; sleep 600", ready: "test -f /tmp/open" } },
        test: "cat made staged new README.md /tmp/open && test ! -e gone -a ! -e .env",
    """)
    local_clone.write_files({"staged": "staged\n", "new": "new\n", "README.md": "edited\n", ".env": "private\n"})
    local_clone.run_git("add", "staged")
    (local_clone.root / "gone").unlink()
    files_before = local_clone.read_all_files()
    result = local_clone.run_cli("try", "--check", "--json")
    assert result.exit_code == 0
    assert result.json["tests"][0]["output"] == "made\nstaged\nnew\nedited\n"
    assert "The service database is ready." in result.stderr
    assert local_clone.read_all_files() == files_before


def test_failing_directory_is_reported_and_others_still_run(local_clone):
    local_clone.write_files({"api/name": "api\n", "web/name": "web\n"})
    local_clone.write_config('test: { api: "cat name; exit 3", web: "cat name" }')
    result = local_clone.run_cli("try", "--check")
    assert result.exit_code == 1
    assert result.stdout == "`test` in api exited with 3.\napi\n\nFailed.\n"
    assert "`test` in web passed" in result.stderr


def test_failed_setup_runs_once_and_skips_tests(local_clone):
    local_clone.write_config('setup: "echo no such package; exit 1", test: "true"')
    result = local_clone.run_cli("try", "--check", "--json")
    assert result.exit_code == 1
    assert result.json["tests"] == []
    assert result.stderr.count("Running `setup`") == 1
    assert "no such package" in result.json["failure"]


def test_junit_failure_overrides_zero_exit_code(local_clone):
    local_clone.write_files({"source.xml": '<testsuite><testcase name="sums"><failure/></testcase></testsuite>'})
    local_clone.write_config('test: "cp source.xml report.xml", junit: "report.xml"')
    result = local_clone.run_cli("try", "--check")
    assert result.exit_code == 1
    assert "has failures: sums" in result.stdout


def test_shallow_detached_worktree_is_checked(local_clone, tmp_path):
    local_clone.commit_files({"src/a": "fine"})
    local_clone.run_git("clone", "--depth=1", local_clone.root.as_uri(), str(tmp_path / "shallow"))
    local_clone.run_git("-C", str(tmp_path / "shallow"), "worktree", "add", "--detach", str(tmp_path / "tree"))
    (tmp_path / "tree/src/a").write_text("BUG")
    result = local_clone.run_cli("try", "--check", "--repo", str(tmp_path / "tree/src"))
    assert result.exit_code == 1
    assert "src/a:BUG" in result.stdout


def test_missing_test_command_is_reported_as_skipped(local_clone):
    local_clone.write_config('setup: "true", test: "pipeline"')
    result = local_clone.run_cli("try", "--check", "--json")
    assert result.exit_code == 0
    assert result.json["passed"] is False
    assert result.json["skipped"] is True
    assert result.json["summary"].startswith("Skipped: no test ran, since `test` is the project's pipeline")


def test_invalid_or_empty_config_is_reported(local_clone):
    for config, expected_message in {"tset: 'true'": ".slopkit/config.ts:1", "": "nothing to check"}.items():
        local_clone.write_config(config)
        result = local_clone.run_cli("try", "--check")
        assert result.exit_code == 2
        assert expected_message in result.stderr
