"""Formats the result of a command for a prompt or a note."""

from kit_core.text.markdown import truncate_middle
from kit_worker.checkout import Checkout, CleanCheckout
from kit_worker.sandbox.interface import CommandResult

MAX_COMMAND_OUTPUT_LENGTH = 8000


def format_command_result(subject: str, result: CommandResult) -> str:
    """Return a sentence on how the command `subject` ended, followed by its truncated output."""
    outcome = "ran out of time" if result.has_timed_out else f"exited with {result.exit_code}"
    return f"{subject} {outcome}.\n{truncate_middle(result.output.strip(), MAX_COMMAND_OUTPUT_LENGTH)}"


def get_setup_failure(checkout: Checkout | CleanCheckout) -> str | None:
    """Return the formatted result of the project's `setup` if it has failed in `checkout`, else None."""
    result = checkout.setup_result
    if result and not result.is_success:
        return format_command_result("The project's `setup`", result)
    return None
