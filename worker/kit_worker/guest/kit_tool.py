"""Calls one of Kit Agency's tools from inside the sandbox.

    kit-tool                  list the tools and their arguments
    kit-tool NAME 'JSON'      call one; with - for JSON, read it from standard input

The exit code is 0 if the call worked and 1 if it did not.
"""

import sys
from http.client import HTTPConnection
from urllib.parse import quote


def main(address: str, token: str, name: str = "", arguments: str = "{}", *extra_arguments: str) -> int:
    # The `kit-tool` wrapper supplies `address` and `token`. The module docstring is the usage text that agents read.
    if extra_arguments or name.startswith("-"):
        print(__doc__)
        return 2
    connection = HTTPConnection(address)
    headers = {"x-api-key": token}
    if name:
        body = sys.stdin.buffer.read() if arguments == "-" else arguments.encode(errors="replace")
        connection.request("POST", "/tools/" + quote(name, safe=""), body, headers)
    else:
        connection.request("GET", "/tools", headers=headers)
    response = connection.getresponse()
    sys.stdout.buffer.write(response.read() + b"\n")
    return int(response.status != 200)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
