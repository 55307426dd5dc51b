"""Checkouts: provisions a project's working copy in a sandbox, and collects validated commits from it."""

from kit_worker.checkout.checkout import Checkout, CheckoutManager, CleanCheckout
from kit_worker.checkout.commit_validator import CollectedCommits, CommitsRejectedError
from kit_worker.checkout.settings import CheckoutSettings

__all__ = [
    "Checkout",
    "CheckoutManager",
    "CheckoutSettings",
    "CleanCheckout",
    "CollectedCommits",
    "CommitsRejectedError",
]
