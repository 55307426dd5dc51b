"""The serialization of cause payloads."""

from kit_core.domain.causes import FlowRunPayload


def test_flow_input_may_have_a_lone_surrogate_in_a_key():
    flow_input = {"a\ud800": "b"}
    assert FlowRunPayload(input=flow_input, username="").to_json() == {"input": flow_input, "username": ""}
