"""The paths of Kit Agency's files in a repository."""

SLOPKIT_DIRECTORY = ".slopkit"
CONFIG_PATH = f"{SLOPKIT_DIRECTORY}/config.ts"

# The file and the directories that `load_definitions` reads.
DEFINITION_PATHS = (
    CONFIG_PATH,
    f"{SLOPKIT_DIRECTORY}/agents",
    f"{SLOPKIT_DIRECTORY}/flows",
    f"{SLOPKIT_DIRECTORY}/skills",
)
