"""Decides which findings a review opens and resolves."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from kit_core.domain.findings import Finding


class FindingChanges(NamedTuple):
    new: list[Finding]
    resolved: list[Finding]
    remaining: list[Finding]  # all that are open afterwards


def plan_finding_changes(
    existing: Iterable[Finding], reported: Iterable[Finding], fixed_ids: Collection[int], *, has_passed: bool
) -> FindingChanges:
    """Compare a review's `reported` findings with the `existing` ones. A review that `has_passed` resolves all."""
    unresolved = [finding for finding in existing if not finding.resolved]
    new = [finding for finding in reported if not any(map(finding.is_duplicate_of, unresolved))]
    resolved = [finding for finding in unresolved if has_passed or finding.id in fixed_ids]
    remaining = [] if has_passed else [finding for finding in (*unresolved, *new) if finding not in resolved]
    return FindingChanges(new, resolved, remaining)
