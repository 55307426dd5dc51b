"""The published schemas and the docs match the config and flow models."""

import json
import re
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml
from markdown_it import MarkdownIt

from kit_console.project_setup.editor_schemas import render_config_types, render_flow_schema
from kit_core.domain.config import Config
from kit_core.formats.loader import load_definitions, load_project_files
from kit_core.text.markdown_sections import parse_acceptance_criteria
from tests.support.project_files import build_project_files

REPOSITORY = Path(__file__).parents[4]
PAGES = {
    name: (REPOSITORY / "docs/reference" / f"{name}.md").read_text()
    for name in ("configuration", "flows", "work-items")
}
EXAMPLES = {
    token.info.partition(" .slopkit/")[2]: token.content
    for page in PAGES.values()
    for token in MarkdownIt().parse(page)
    if token.type == "fence" and token.info != "text"
}


@pytest.mark.parametrize(
    ("name", "render_schema"), [("flow.schema.json", render_flow_schema), ("config.d.ts", render_config_types)]
)
def test_published_schemas_are_current(name, render_schema):
    assert (REPOSITORY / "schemas" / name).read_text() == render_schema(), (
        "run: python -m kit_console.project_setup.editor_schemas schemas"
    )


def test_flow_schema_accepts_valid_flows_and_rejects_invalid_ones():
    schema = json.loads(render_flow_schema())
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    builtin_sources = [file.read_text() for file in (resources.files("kit_core.builtin") / "flows").iterdir()]
    for text in (*builtin_sources, *(text for path, text in EXAMPLES.items() if path.startswith("flows/"))):
        validator.validate(yaml.safe_load(text))
    for stage in ({"name": "A", "action": "agent"}, {"name": "a", "action": {"run": []}}, {"name": "a"}):
        assert not validator.is_valid({"stages": [stage]})


def test_documented_examples_form_a_valid_project():
    assert "" not in EXAMPLES, "every example names its file"
    definitions, items = load_project_files(build_project_files(EXAMPLES))
    assert definitions.config.agents["reviewer"].effort == "high"
    assert definitions.flows["review"].stages[0].action.quorum == 2
    assert list(definitions.skills) == ["migrations"]
    assert {item.id: (item.parent, len(parse_acceptance_criteria(item.body))) for item in items} == {
        "discounts": (None, 0),
        "redeem-codes": ("discounts", 0),
        "store-codes": ("redeem-codes", 0),
        "apply-code": ("redeem-codes", 2),
    }


def test_docs_list_every_config_key_and_scalar_default():
    page = PAGES["configuration"]
    for key, default in Config().model_dump(mode="json", by_alias=True).items():
        default_cell = "" if default is None or isinstance(default, dict) else f" `{json.dumps(default)}` |"
        assert f"| `{key}` |{default_cell}" in page
    for section in Config.model_json_schema()["$defs"].values():
        assert all(re.search(rf"[` ]{key}[`:]", page) for key in section.get("properties", ()))


def test_docs_list_each_builtin_flow_with_its_stages():
    for name, flow in load_definitions({}).flows.items():
        stages = ", ".join(f"`{stage.name}`" for stage in flow.stages)
        assert re.search(rf"^\| `{name}` \|.*\| {stages} \|$", PAGES["flows"], re.MULTILINE)
