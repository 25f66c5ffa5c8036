"""Reads a stream's packets ahead of its decoder.

Packets are cheap to buffer, and they give the true end of the video in time to plan its last windows.
"""

from collections import deque
from collections.abc import Iterator

import av
from av.container import InputContainer

from mcn.model.video.container_validation import is_complete_jpeg

LOOKAHEAD_S = 2.1
_MAX_BUFFERED_PACKETS = 1024
_MAX_BUFFERED_BYTES = 128 * 2**20

Packet = av.Packet[av.VideoStream]


class Demuxer:
    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream, self._format = container, stream, container.format.name
        self.time_base_s = float(stream.time_base)
        self.frame_interval_s = 1 / float(stream.guessed_rate or 25)
        self.in_decoding_order = self._format == "avi"  # AVI numbers packets, not frames.
        # Of the packets read so far:
        self.frame_count = 0  # those with a frame to display
        self.end_s: float | None = None  # the timestamp at which they end
        self.last_position = 0  # in the file
        self.packet_loss_s: float | None = None  # the timestamp after which some were first missing
        self.is_truncated = False

    def __iter__(self) -> Iterator[Packet]:
        queue: deque[Packet] = deque()
        buffered_bytes = 0
        for packet in self._iter_complete_packets():
            self._update_totals(packet)
            queue.append(packet)
            buffered_bytes += packet.size
            while queue and (buffered_bytes > _MAX_BUFFERED_BYTES or self._is_lookahead_full(queue)):
                buffered_bytes -= queue[0].size
                yield queue.popleft()
        yield from queue

    def _iter_complete_packets(self) -> Iterator[Packet]:
        packets = (packet for packet in self._container.demux(self._stream) if packet.size)
        try:
            if self._format == "jpeg_pipe":
                yield from self._iter_jpeg_packets(packets)
            elif self._format == "mpegts":
                yield from self._iter_mpegts_packets(packets)
            else:
                for packet in packets:
                    self.is_truncated = packet.is_corrupt  # The file ends inside it.
                    if not self.is_truncated:
                        yield packet
                    if self.is_truncated or self._format == "png_pipe":
                        return
        except av.FFmpegError:
            self.is_truncated = True

    def _iter_jpeg_packets(self, packets: Iterator[Packet]) -> Iterator[Packet]:
        """Yields MJPEG frames, but not previews, gain maps or videos appended to a photo."""
        signature = b""  # the first image's first two markers
        for packet in packets:
            data = bytes(packet)
            signature = signature or data[:4]
            if self.frame_count == 1 and not data.startswith(signature):
                return
            self.is_truncated = not is_complete_jpeg(data)
            if not self.is_truncated:
                yield packet
            has_extras_index = self.frame_count == 1 and b"MPF\0" in data[:200_000]
            if self.is_truncated or has_extras_index:
                return

    def _iter_mpegts_packets(self, packets: Iterator[Packet]) -> Iterator[Packet]:
        """Records packet loss: a continuity error with a time gap. Without one, two files were joined."""
        previous_dts, suspect = None, 0
        for packet in packets:
            suspect = 4 if packet.is_corrupt else suspect - 1
            if packet.dts is not None:
                step_s = 0 if previous_dts is None else (packet.dts - previous_dts) * self.time_base_s
                if step_s > 3.5 * self.frame_interval_s and suspect > 0 and self.packet_loss_s is None:
                    self.packet_loss_s = self.end_s
                previous_dts = packet.dts
            yield packet

    def _update_totals(self, packet: Packet) -> None:
        self.last_position = packet.pos or self.last_position
        if packet.is_discard:  # outside the edit list
            return
        self.frame_count += 1
        timestamp = packet.dts if self.in_decoding_order else packet.pts
        if timestamp is not None:
            duration_s = (packet.duration or 0) * self.time_base_s or self.frame_interval_s
            end_s = timestamp * self.time_base_s + duration_s
            has_restarted = self.end_s is None or end_s < self.end_s - LOOKAHEAD_S
            self.end_s = end_s if has_restarted else max(end_s, self.end_s or 0)

    def _is_lookahead_full(self, queue: deque[Packet]) -> bool:
        first, last, span_s = queue[0].dts, queue[-1].dts, len(queue) * self.frame_interval_s
        if first is not None and last is not None and last >= first:
            span_s = (last - first) * self.time_base_s
        return span_s > LOOKAHEAD_S or len(queue) > _MAX_BUFFERED_PACKETS
