"""Large inputs that are within the limits. `tests/integration/limits` covers those that exceed them."""

from kit_core.formats.loader import load_definitions
from tests.support.project_files import build_project_files, collect_diagnostics
from tests.support.sample_files import build_task_source


def test_long_cycle_gives_one_short_diagnostic():
    [diagnostic] = collect_diagnostics(
        {
            f"plans/tasks/t{index}/TASK.md": build_task_source(f"blocked_by: t{(index + 1) % 2000}")
            for index in range(2000)
        }
    )
    assert "a cycle" in diagnostic.message
    assert len(diagnostic.message) < 200


def test_config_near_the_size_limit_is_parsed():
    env = {f"V{index}": "é" * (index % 17) + "x" for index in range(2200)}
    text = "export default { env: {\n" + "".join(f'{key}: "{value}",\n' for key, value in env.items()) + "} };"
    assert len(text.encode()) > 60_000
    assert load_definitions(build_project_files({"config.ts": text})).config.env == env
