"""Settings for the retention of checkouts and the size of a job's commits."""

from pydantic import Field, PositiveFloat, PositiveInt

from kit_core.settings import Settings


class CheckoutSettings(Settings):
    checkout_keep_days: PositiveFloat = Field(
        7, description="An idle checkout is removed after this long, and a project's prepared one is built anew."
    )
    checkout_keep_count: PositiveInt = Field(
        100, description="The maximum number of checkouts to keep. The least recently used are evicted."
    )
    commit_limit_mb: PositiveInt = Field(
        50, description="The most that one job's commits may add to a repository, before compression."
    )
    commit_limit_count: PositiveInt = Field(500, description="The most commits that one job may make.")
