"""The demo's sample project, and the model script that acts as its agents."""

from kit_simulator.sample.agents import generate_reply
from kit_simulator.sample.project import FILES, FIRST_TASK, SPEC, SPEC_PATH

__all__ = ["FILES", "FIRST_TASK", "SPEC", "SPEC_PATH", "generate_reply"]
