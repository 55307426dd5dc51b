"""Inputs that exceed each parser's limits, and the worst known inputs within them.

Run as a program, it parses each under CPU and memory limits, and prints the results as JSON.
"""

import json
import os
import resource
import signal
import traceback
from functools import partial
from pathlib import Path

from kit_acceptor.webhook import WebhookRejectedError
from kit_core.errors import KitError
from kit_core.gitlab.parsing import parse_job_log
from kit_core.gitlab.project import MAX_LOG_TAIL_BYTES
from kit_core.messages.reasons import format_reason
from kit_core.text import diffs
from kit_core.text.gitlab_text import MAX_NOTE_BYTES, sanitize_for_gitlab
from kit_core.text.markers import parse_marker
from kit_sync import notes
from kit_worker.agent.interface import ToolError
from kit_worker.verification import junit
from tests.support.parsers import (
    build_comment,
    encode_payload,
    load_project_files,
    parse_junit_report,
    parse_watch_output,
    route_webhook_body,
)
from tests.support.scalable_inputs import (
    build_junit_report,
    build_many_labels_payload,
    build_push_payload,
    build_test_diff,
)
from tests.support.webhooks import build_note_payload

MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 512 * 2**20  # in addition to the process's current address space


def build_reference_chain(first_line, line_template):
    """Return `first_line` and 200 lines, each of which refers to the previous one."""
    return "\n".join([first_line, *(line_template.format(index=index + 1, previous=index) for index in range(200))])


def build_file_call(path, text):
    return partial(load_project_files, {path: text})


def build_webhook_call(build_payload):
    return lambda: format_reason(route_webhook_body(encode_payload(build_payload())).reason)


def build_mention_call(filler):
    return build_webhook_call(lambda: build_note_payload("@kit-developer " + filler * (2**20 // len(filler))))


def build_sanitize_call(filler):
    return lambda: sanitize_for_gitlab("/close\n" + filler * (MAX_NOTE_BYTES // len(filler) - 10), ())[:10]


def build_junit_call(data):
    return lambda: junit.format_case_counts(parse_junit_report(data))


build_config_call = partial(build_file_call, "config.ts")
build_flow_call = partial(build_file_call, "flows/a.yaml")
build_spec_call = partial(build_file_call, "specs/a/SPEC.md")
ENTITIES = "".join(f'<!ENTITY e{index + 1} "&e{index};&e{index};">' for index in range(60))

# Maps each name to a call, and to the text that its result or error message must contain.
EXTREME_CASES = {
    "file size": (build_spec_call("# A\n" + "x" * 600_000), "larger than 512 KiB"),
    "file lines": (build_spec_call("# A\n" + "- x\n" * 10_001), "10,000 lines"),
    "blockers": (build_spec_call(f"---\nblocked_by: {'b,' * 201}\n---\n# A\nText"), "at most 200"),
    "title": (build_spec_call(f"# {'x' * 241}\nText"), "over 240 characters"),
    "nested quotes": (build_spec_call(">" * 500_000), "no title"),
    "link definitions": (build_spec_call("[a]: <b\n" * 9000), "no title"),
    "work items": (
        lambda: load_project_files({f"specs/s{index}/SPEC.md": "" for index in range(50_001)}),
        "50,000 work items",
    ),
    "definitions": (
        lambda: load_project_files({f"agents/r{index}.md": "x" for index in range(501)}),
        "more than 500 roles",
    ),
    "config size": (build_config_call("a<" * 40_000), "larger than 64 KiB"),
    "config errors": (build_config_call("/[" * 30_000), "too many syntax errors"),
    "config generics": (build_config_call("a<" * 30_000), "syntax error"),
    "nested arrays": (build_config_call("export default " + "[" * 20_000 + "]" * 20_000), "nested"),
    "nested parentheses": (build_config_call("export default " + "(" * 20_000 + "1" + ")" * 20_000), "nested"),
    "unclosed": (build_config_call("export default " + "{a:" * 20_000), "syntax error"),
    "nested constants": (
        build_config_call(build_reference_chain("const a0 = 1;", "const a{index} = [a{previous}];")),
        "nested",
    ),
    "constants": (
        build_config_call(build_reference_chain("const a0 = 1;", "const a{index} = [a{previous}, a{previous}];")),
        "expands",
    ),
    "spreads": (
        build_config_call(
            build_reference_chain("const a0 = [1];", "const a{index} = [...a{previous}, ...a{previous}];")
        ),
        "expands",
    ),
    "wide spread": (build_config_call(f"const a = [{'1,' * 9000}]; export default [{'...a,' * 9000}]"), "expands"),
    "long text": (build_config_call(f"const a = '{'x' * 50_000}'; export default [{'a,' * 1000}]"), "expands"),
    "long number": (build_config_call(f"export default {'9' * 50_000}"), "not a usable number"),
    "nested yaml": (build_flow_call("- " * 100_000), "nest"),
    "nested brackets": (build_flow_call("[" * 500_000), "nest"),
    "schema": (build_flow_call(f"input: {{enum: [{'1,' * 2000}]}}\nstages: [{{name: a, action: agent}}]"), "1,000"),
    "aliases": (
        build_flow_call(build_reference_chain("a0: &a0 x", "a{index}: &a{index} [*a{previous}, *a{previous}]")),
        "expands",
    ),
    "merges": (
        build_flow_call(
            build_reference_chain("a0: &a0 {x: 1}", "a{index}: &a{index} {{a: *a{previous}, <<: *a{previous}}}")
        ),
        "nested",
    ),
    "stages": (build_flow_call("stages:\n" + "- {name: a, action: agent}\n" * 51), "at most 50"),
    "webhook nesting": (partial(route_webhook_body, b"[" * 25 * 2**20), "nested too deeply"),
    "webhook nesting, with a NUL": (partial(route_webhook_body, b'{"\\u0000":' * 10**6), "nested too deeply"),
    "webhook number": (partial(route_webhook_body, b'{"a":' + b"9" * 10**7 + b"}"), "not a JSON object"),
    "webhook files": (build_webhook_call(lambda: build_push_payload(500_000)), "the default branch moved"),
    "webhook labels": (build_webhook_call(lambda: build_many_labels_payload(50_000)), "kit::task added"),
    "webhook of wrong values": (
        build_webhook_call(lambda: {**build_many_labels_payload(1), "labels": [0] * 5_000_000}),
        "unexpected labels",
    ),
    **{
        f"mention, then {filler!r}": (build_mention_call(filler), "mentions")
        for filler in ("[", "![a](", "*a _b ", "`a``", "<!--", "&", "\n>>> ")
    },
    **{
        f"posted {filler!r}": (build_sanitize_call(filler), "/close")
        for filler in ("\n>", "\n/a", "\n[a]: <b", "<!-- ", "glpat-", "\n- a")
    },
    "markers": (lambda: parse_marker("<!-- kit a" * 100_000 + "\n<!-- kit b=c -->"), "'b': 'c'"),
    "notes.md": (
        lambda: notes.render_notes_file(b"<!-- note 1 a -->\n" * 50_000, [build_comment(1, "Text")]),
        "> Text",
    ),
    "diff": (lambda: diffs.find_weakened_tests(build_test_diff(6000)), "more of this kind"),
    "job log": (lambda: parse_job_log(b"section_end:1:" * (MAX_LOG_TAIL_BYTES // 14) + b"FAILED"), "FAILED"),
    "report entities": (
        build_junit_call(f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><testsuite>&e60;</testsuite>'.encode()),
        "1 unreadable",
    ),
    "report nesting": (build_junit_call(b"<testsuite>" * 100_000 + b"</testsuite>" * 100_000), "1 unreadable"),
    "report cases": (
        lambda: junit.get_test_outcome("a.py::7", parse_junit_report(build_junit_report(100_000))),
        "passed",
    ),
    "watch events": (
        partial(parse_watch_output, json.dumps({"events": [{"id": index} for index in range(1001)]})),
        "too long",
    ),
    "watch nesting": (partial(parse_watch_output, "[" * 10**6), "printed no JSON"),
    "event nesting": (
        partial(parse_watch_output, f'{{"events": [{{"id": 1, "a": {"[" * 600}{"]" * 600}}}]}}'),
        "nested",
    ),
}


def run_with_resource_limits(call):
    """Run `call` in a child process. Return its result or error message as `output`, and its CPU time."""
    read_fd, write_fd = os.pipe()
    if (child_pid := os.fork()) == 0:
        try:
            current_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (current_bytes + MAX_MEMORY_BYTES,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS,) * 2)
            try:
                output = str(call())
            except (KitError, WebhookRejectedError, ToolError) as error:
                output = str(error)
            os.write(write_fd, output[-2000:].encode())
            os._exit(0)
        finally:
            os.write(write_fd, traceback.format_exc(limit=-3).encode())
            os._exit(1)
    os.close(write_fd)
    with open(read_fd) as pipe:
        output = pipe.read()
    _, status, usage = os.wait4(child_pid, 0)
    if os.WIFSIGNALED(status):
        output = signal.Signals(os.WTERMSIG(status)).name
    return {"has_finished": status == 0, "output": output, "cpu_seconds": usage.ru_utime + usage.ru_stime}


if __name__ == "__main__":
    load_project_files({"specs/a/SPEC.md": "Text\n# A\n"})  # triggers the lazy imports before any child is forked
    results = {name: run_with_resource_limits(call) for name, (call, _) in EXTREME_CASES.items()}
    print(
        json.dumps(
            results | {"too much memory": run_with_resource_limits(lambda: len(bytearray(2 * MAX_MEMORY_BYTES)))}
        )
    )
