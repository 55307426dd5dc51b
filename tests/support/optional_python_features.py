"""Parts of the standard library that some Linux builds of Python lack."""

# These require a C library that was present when Python was built.
OPTIONAL_MODULES = {
    "bz2": "_bz2",
    "compression.bz2": "_bz2",
    "compression.lzma": "_lzma",
    "compression.zstd": "_zstd",
    "curses": "_curses",
    "dbm": "_dbm",
    "lzma": "_lzma",
    "readline": "readline",
    "sqlite3": "_sqlite3",
    "tkinter": "_tkinter",
}
# These require a newer glibc or newer kernel headers than portable builds are compiled against.
OPTIONAL_ATTRIBUTES = {
    "fcntl": ["F_ADD_SEALS", "F_GET_SEALS", "F_OFD_GETLK", "F_OFD_SETLK", "F_OFD_SETLKW", "FICLONE", "FICLONERANGE"],
    "os": [
        *("copy_file_range", "getrandom", "memfd_create", "O_TMPFILE", "P_PIDFD", "pidfd_getfd", "pidfd_open"),
        *("RWF_NOWAIT", "statx"),
    ],
    "signal": ["pidfd_send_signal"],
}
# A sitecustomize module that makes an interpreter behave like a build without any of them.
REMOVAL_SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({list(OPTIONAL_MODULES.values())!r}))
for module_name, attributes in {OPTIONAL_ATTRIBUTES!r}.items():
    for attribute in attributes:
        vars(__import__(module_name)).pop(attribute, None)
"""
