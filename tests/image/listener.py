"""Run a command as the name server of a network namespace that has only loopback.

Prints `asked NAME` for each name that anything there looks up. It also runs inside images.
"""

import socket
import subprocess
import sys
import threading


def listen(server):
    while True:
        query, client = server.recvfrom(4096)
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        print("asked", ".".join(labels), flush=True)
        server.sendto(query[:2] + b"\x81\x83" + query[4:], client)  # no such name


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this namespace has a way out"
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))
    threading.Thread(target=listen, args=[server], daemon=True).start()
    sys.exit(subprocess.call(sys.argv[1:]))
