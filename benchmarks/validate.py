"""Measures `kit validate` as a subprocess, on a small and a large project."""

from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.cli import measure_process

TASK_TEMPLATE = """\
---
blocked_by: [{blocker}]
risk: low
---
# Change number {index}

{prose}

## Acceptance criteria

- The total includes the discount.
- An expired code is refused, with the reason.
- The receipt names the code.
"""


def write_project(root: Path, item_count: int) -> None:
    """Write `item_count` work items: epics of nine tasks, each task blocked by the previous one."""
    files = {"config.ts": 'export default { model: "anthropic/claude-sonnet-4-6", test: "make test" };\n'}
    prose, blocker = "The cart applies `discount` before tax, and rounds once. " * 20, ""
    for index in range(item_count):
        epic_directory = f"plans/epics/epic-{index // 10}"
        if index % 10 == 0:
            files[f"{epic_directory}/EPIC.md"] = f"# Epic {index}\n\n{prose}\n"
        else:
            files[f"{epic_directory}/tasks/task-{index}/TASK.md"] = TASK_TEMPLATE.format(
                blocker=blocker, index=index, prose=prose
            )
            blocker = f"task-{index}"
    for name, text in files.items():
        path = root / ".slopkit" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main(round_count: int = 5) -> None:
    with harness.create_temporary_directory() as directory:
        contenders = {}
        for item_count in (10, 5000):
            write_project(root := directory / str(item_count), item_count)
            contenders[f"{item_count:,}"] = partial(measure_process, [*harness.KIT_COMMAND, "validate", str(root)])
        print(harness.format_table("Work items", harness.run_interleaved(contenders, round_count)))
