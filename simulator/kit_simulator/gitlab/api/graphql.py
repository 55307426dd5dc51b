"""The GraphQL endpoint. It supports only `mergeRequestRequestChanges`, which has no REST equivalent."""

import re
from typing import Any

from kit_simulator.gitlab.actions import reviews
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.model import Project
from kit_simulator.gitlab.routing import RequestContext, build_json_response, is_numeric_id, register_route

_MUTATION_PATTERN = re.compile(r"(?:(\w+)\s*:\s*)?mergeRequestRequestChanges\s*\(\s*input\s*:\s*(\$\w+|\{[^}]*\})\s*\)")
_INPUT_FIELD_PATTERN = re.compile(r'(\w+)\s*:\s*(?:"([^"]*)"|\$(\w+))')
_ACCESS_DENIED_MESSAGE = (
    "The resource that you are attempting to access does not exist or you don't have permission to perform this action"
)


@register_route("POST", "/api/graphql", skips_api_authentication=False)
def handle_graphql_request(context: RequestContext) -> Any:
    return build_json_response(
        _execute_query(context, context.get_string("query") or "", context.get_object("variables") or {})
    )


def _execute_query(context: RequestContext, query: str, variables: Json) -> Json:
    match = _MUTATION_PATTERN.search(query)
    if match is None or not re.search(r"\bmutation\b", query):
        return {"errors": [{"message": "The simulator knows only the mutation mergeRequestRequestChanges"}]}
    field = match[1] or "mergeRequestRequestChanges"
    argument = match[2]
    if argument.startswith("$"):
        mutation_input = variables.get(argument[1:])
    else:
        mutation_input = {
            name: variables.get(variable) if variable else text
            for name, text, variable in _INPUT_FIELD_PATTERN.findall(argument)
        }
    if not isinstance(mutation_input, dict) or not all(
        isinstance(mutation_input.get(name), str) for name in ("projectPath", "iid")
    ):
        return {"errors": [{"message": "MergeRequestRequestChangesInput needs projectPath and iid, both as strings"}]}
    project = context.instance.paths.get(mutation_input["projectPath"].lower())
    iid = mutation_input["iid"]
    mr = project.merge_requests.get(int(iid)) if isinstance(project, Project) and is_numeric_id(iid) else None
    if mr is None or not mr.can_edit(context.user):
        return {"errors": [{"message": _ACCESS_DENIED_MESSAGE, "path": [field]}], "data": {field: None}}
    with mr.project.lock:
        error_message = reviews.submit_review(mr, context.user, "requested_changes")
    payload = {
        "errors": [error_message] if error_message else [],
        "mergeRequest": {"id": f"gid://gitlab/MergeRequest/{mr.id}", "iid": str(mr.iid)},
        "clientMutationId": mutation_input.get("clientMutationId"),
    }
    selected_fields = set(re.findall(r"\w+", query[match.end() :]))
    return {"data": {field: {name: value for name, value in payload.items() if name in selected_fields}}}
