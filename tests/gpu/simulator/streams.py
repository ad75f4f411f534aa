"""torch.cuda's streams and events. Work is done when it is queued, so only the host's waits are of interest."""

import time

import torch

from simulator import native, state

CUDA = int(torch._C._autograd.DeviceType.CUDA)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        state.use_driver()
        if not identity:
            index = torch.cuda._get_device_index(device, optional=True)
            identity = {"stream_id": native.library.new_stream(), "device_index": index, "device_type": CUDA}
        return super().__new__(cls, **identity)

    @property
    def cuda_stream(self):
        return self.stream_id

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        state.host_waits("Stream.synchronize")


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        self.recorded_s = time.perf_counter()

    def wait(self, stream=None):
        pass

    def synchronize(self):
        """torch's sync debug mode lets this pass: the host waits for earlier work, while later work is queued."""
        state.refuse_in_capture("Event.synchronize")

    def elapsed_time(self, end):
        return 1000 * (end.recorded_s - self.recorded_s)
