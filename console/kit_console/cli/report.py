"""`kit report`: writes a self-contained HTML report of a job, merge request or spec."""

from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy import json
lazy import re
lazy import shutil
lazy import tempfile

import typer

from kit_core.errors import KitError
lazy from kit_console.database import open_database
lazy from kit_console.web.report import render_html_report
lazy from kit_core.clock import get_current_time
lazy from kit_core.views import resolve_reference


def register_commands(app: typer.Typer) -> None:
    app.command("report")(export_report)


def export_report(
    reference: Annotated[str, typer.Argument(help="A job's id, group/project!12, group/project:spec-id or a URL.")],
    output_path: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="The output file. Defaults to kit-report-<name>.html."),
    ] = None,
    should_print_json: Annotated[bool, typer.Option("--json", help="Print the file's path as JSON.")] = False,
) -> None:
    """Write one offline HTML file with the flow as it ran, the transcripts, the evidence and the cost.

    Example: kit report 'my-group/my-project!12' -o report.html
    """
    report_path = asyncio.run(_write_report(reference, output_path))
    if should_print_json:
        print(json.dumps({"path": str(report_path.resolve()), "bytes": report_path.stat().st_size}))
    else:
        print(f"Wrote {report_path}")


async def _write_report(reference_text: str, output_path: Path | None) -> Path:
    """Write the report to `output_path`, or else to a file named after the reference, and return its path."""
    async with open_database() as db:
        async with db.begin() as conn:
            reference = await resolve_reference(conn, reference_text)
        slug = re.sub(r"[^A-Za-z0-9]+", "-", str(reference))
        report_path = output_path or Path(f"kit-report-{slug}.html")
        try:
            # Render to a temporary file first, so that a rendering error does not truncate an existing report.
            with tempfile.TemporaryFile() as temporary_file:
                async for chunk in render_html_report(db, reference, get_current_time()):
                    temporary_file.write(chunk.encode())
                temporary_file.seek(0)
                with report_path.open("wb") as report_file:
                    shutil.copyfileobj(temporary_file, report_file)
        except OSError as error:
            raise KitError(f"Cannot write {error.filename or 'the report'}: {error.strerror}") from None
    return report_path
