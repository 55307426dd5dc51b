"""The settings of a worker's runtime."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kit_core.monitoring import MetricsSettings
from kit_core.policy.scheduling import SharingMode


class WorkerSettings(MetricsSettings):
    concurrency: PositiveInt = Field(4, description="How many agents' jobs one worker runs at once.")
    parallel_jobs: PositiveInt | None = Field(None, description="The most agents' jobs at once, over all workers.")
    project_parallel_jobs: PositiveInt | None = Field(
        None, description="The most agents' jobs at once in one project. Its `parallelJobs` can only lower this."
    )
    sharing: SharingMode = Field(
        "round-robin", description="How projects share workers: round-robin, priority or focus."
    )
    lease_seconds: PositiveFloat = Field(60, description="How long a silent worker keeps its jobs.")
    poll_seconds: PositiveFloat = Field(1, description="How often a worker looks for work that it was not told of.")
    job_retries: NonNegativeInt = Field(3, description="How often a job that failed or lost its worker is run again.")
    backoff_seconds: NonNegativeFloat = Field(
        5, description="The wait after a failure or an outage. It doubles each time, up to five minutes."
    )
