"""Run by the VIP's new holder: tells the former holder's clients that their connections are gone.

A client with nothing to send would not find out until its next heartbeat. So each gets a TCP segment with a wrong
sequence number. Its kernel answers with the right one, and ours, which knows no such connection, resets it. A
connection that is alive comes to no harm by this.
"""

import contextlib
import itertools
import re
import socket
import struct
import sys
import time

# HAProxy lets this one request through, to the letter.
QUESTION = "show table clients data.gpc0 gt 0"
_SYN_ACK = 0x12  # Linux's firewalls and address translation would drop a bare ACK that is out of sequence


def open_connections(door: str) -> list[tuple[str, int, int]]:
    """Each client's address and port, and the port that it dialled."""
    with socket.socket(socket.AF_UNIX) as haproxy:
        haproxy.settimeout(10)
        haproxy.connect(f"\0{door}".ljust(108, "\0"))  # as HAProxy pads an abstract name
        haproxy.sendall(f"{QUESTION}\n".encode())
        table = haproxy.makefile().read()
    return [(host, int(port), int(ours)) for host, port, ours in re.findall(r"key=([\d.]+):(\d+):(\d+) ", table)]


def stray_segment(vip: str, our_port: int, client: str, client_port: int) -> bytes:
    def header(checksum: int) -> bytes:
        return struct.pack("!HHIIBBHHH", our_port, client_port, 0, 0, 5 << 4, _SYN_ACK, 1024, checksum, 0)

    summed = socket.inet_aton(vip) + socket.inet_aton(client) + struct.pack("!HH", socket.IPPROTO_TCP, 20) + header(0)
    return header(-int.from_bytes(summed, "big") % 0xFFFF)


def wake(vip: str, door: str) -> None:
    connections = sorted(open_connections(door))
    # Again after Keepalived's second announcement, for those that missed the first.
    for pause in (0, 1.2):
        time.sleep(pause)
        for client, own in itertools.groupby(connections, lambda connection: connection[0]):
            # A socket each: what waits for the ARP answer of a client that is gone fills a socket's buffer.
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as wire,
            ):
                wire.bind((vip, 0))  # fails if the VIP has moved on
                for _, client_port, our_port in own:
                    wire.sendto(stray_segment(vip, our_port, client, client_port), (client, 0))


if __name__ == "__main__":
    wake(*sys.argv[1:])
