import asyncio
import socket

import pytest

from mirrorflow.cluster.channel import Channel, SignatureError


class Tap:
    """A writer that remembers the last thing written."""

    def __init__(self, writer):
        self.writer = writer

    def write(self, data):
        self.last = data
        self.writer.write(data)

    def __getattr__(self, name):
        return getattr(self.writer, name)


async def connected():
    ends = []
    for is_coordinator, connection in zip((False, True), socket.socketpair(), strict=True):
        reader, writer = await asyncio.open_connection(sock=connection)
        tap = Tap(writer)
        ends.append((Channel(reader, tap, is_coordinator), tap))
    await asyncio.gather(*(channel.greet(b"secret") for channel, _ in ends))
    return ends


@pytest.mark.parametrize("trick", ["repeated", "reflected", "from another connection"])
def test_a_frame_is_valid_only_in_its_place(trick):
    async def scenario():
        (node, nodes_tap), (hub, hubs_tap) = first = await connected()
        (_, other_tap), (other_hub, _) = second = await connected()
        node.send({"rank": 1})
        assert await hub.receive() == {"rank": 1}
        sender, receiver = {
            "repeated": (nodes_tap, hub),
            "reflected": (hubs_tap, node),
            "from another connection": (other_tap, other_hub),
        }[trick]
        sender.write(nodes_tap.last)
        with pytest.raises(SignatureError):
            await receiver.receive()
        for channel, _ in first + second:
            channel.close()

    asyncio.run(scenario())
