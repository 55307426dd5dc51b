"""Performs the setup steps that bwrap cannot, then execs it: launcher.py [STEP VALUE...]... -- PROGRAM ARGUMENT...

`unroot UID PATH...` switches a root worker to UID. In a user namespace, the host's root would still be exempt from
RLIMIT_NPROC, and would still own the devices and much of /proc. UID cannot traverse directories such as /root, so each
PATH is first bind-mounted at /tmp/<its index> in a private mount namespace.

`overlay WORK LOWER... UPPER` is for a bwrap older than 0.11. It mounts the overlay that a newer one would, with the
same privileges, over UPPER in a private mount namespace. If WORK is empty, the overlay is read-only.

All paths are absolute.
"""

import ctypes
import os
import sys

STAGING_DIRECTORY = "/tmp"
_CLONE_NEWNS, _CLONE_NEWUSER, _PR_SET_DUMPABLE = 0x20000, 0x10000000, 4
_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_REC, _MS_SLAVE = 0x2, 0x4, 0x1000, 0x4000, 0x80000
_libc = ctypes.CDLL(None, use_errno=True)


def _raise_for_errno(return_value: int) -> None:
    if return_value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, file_system_type: str, flags: int, options: str = "") -> None:
    _raise_for_errno(
        _libc.mount(
            source.encode(), target.encode(), file_system_type.encode(), ctypes.c_ulong(flags), options.encode()
        )
    )


def _open_path_alias(path: str) -> str:
    """Return a /proc/self/fd alias of `path`. It survives later mounts, and has no comma or colon to escape."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _drop_root_privileges(uid: str, *paths: str) -> None:
    """Bind-mount `paths` under `STAGING_DIRECTORY`, then switch to the user and group `uid`."""
    _raise_for_errno(_libc.unshare(_CLONE_NEWNS))
    _mount("none", "/", "", _MS_REC | _MS_SLAVE)
    sources = [_open_path_alias(path) for path in paths]
    _mount("tmpfs", STAGING_DIRECTORY, "tmpfs", 0)
    for index, source in enumerate(sources):
        target = f"{STAGING_DIRECTORY}/{index}"
        if os.path.isdir(source):
            os.mkdir(target)
        else:
            os.mknod(target)
        _mount(source, target, "", _MS_BIND | _MS_REC)
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))


def _mount_overlay(work_directory: str, *layers: str) -> None:
    """Mount an overlay of `layers`, lowest first, over the last one. It is writable if `work_directory` is given."""
    uid, gid = os.getuid(), os.getgid()
    # setuid makes a process non-dumpable, which leaves the ID map files below owned by root.
    _raise_for_errno(_libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0))
    _raise_for_errno(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    for name, content in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(content.encode())
    lower_directories = [_open_path_alias(layer) for layer in layers]
    options = []
    if work_directory:
        # Without `volatile`, unmounting waits until the host has synced the whole underlying file system.
        options += [f"upperdir={lower_directories.pop()}", f"workdir={_open_path_alias(work_directory)}", "volatile"]
    options += [f"lowerdir={':'.join(reversed(lower_directories))}", "userxattr"]
    _mount("overlay", _open_path_alias(layers[-1]), "overlay", _MS_NOSUID | _MS_NODEV, ",".join(options))


# Each step's function, and the template of its error message.
_STEPS = frozendict(
    {
        "unroot": (
            _drop_root_privileges,
            "root cannot run bwrap as another user here ({}); run kit as an ordinary user",
        ),
        "overlay": (_mount_overlay, "this host refuses to mount the checkout's overlay ({})"),
    }
)


def main() -> None:
    arguments = sys.argv[1:]
    while (step_name := arguments.pop(0)) != "--":
        run_step, error_template = _STEPS[step_name]
        value_count = next(index for index, argument in enumerate(arguments) if argument == "--" or argument in _STEPS)
        try:
            run_step(*arguments[:value_count])
        except OSError as error:
            sys.exit(error_template.format(error.strerror))
        del arguments[:value_count]
    try:
        os.execv(arguments[0], arguments)
    except OSError as error:
        sys.exit(f"{arguments[0]} cannot be run by the sandbox's user ({error.strerror})")


if __name__ == "__main__":
    main()
