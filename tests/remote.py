"""Sends the C++ back end's calls to native/driver.cpp, in another process."""

import ctypes
import struct
import subprocess

import torch

from indexcache.backends import cpu_layer, native


class Remote:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pairs = [entry.split("=") for entry in self.process.stdout.readline().decode().split()]
        self.supported = {name: flag == "1" for name, flag in pairs}
        self.calls = 0

    def take_over(self, monkeypatch, instruction_set):
        number, described, describe = list(self.supported).index(instruction_set), [], native.describe

        def note(*tensors):
            described.extend((tensor, describe(tensor)) for tensor in tensors if tensor is not None)
            return describe(*tensors)

        def note_matrix(weight):
            described.extend((x, struct.pack("=Q", x.data_ptr())) for x in (weight.codes, weight.scales))
            return describe_matrix(weight)

        describe_matrix = cpu_layer._describe_matrix
        monkeypatch.setattr(cpu_layer, "_describe_matrix", note_matrix)

        def call(name, packed):
            self._call(name, number, packed, described)
            described.clear()

        monkeypatch.setattr(native, "describe", note)
        monkeypatch.setattr(native, "call", call)
        monkeypatch.setattr(native, "instruction_set", lambda: instruction_set)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def _call(self, name, number, packed, described):
        message = [_sized(f"ic_{name}".encode()), _integers(number, torch.get_num_threads()), _sized(packed)]
        message.append(_integers(len(described)))
        for tensor, description in described:
            place = packed.index(description)
            packed = packed.replace(description, bytes(len(description)), 1)
            message += [_integers(place), _sized(ctypes.string_at(tensor.data_ptr(), _extent(tensor)))]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        for tensor, _ in described:
            content = self.process.stdout.read(_extent(tensor))
            assert len(content) == _extent(tensor), "the driver stopped; its report is on standard error"
            ctypes.memmove(tensor.data_ptr(), content, len(content))
        self.calls += 1


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _integers(*values):
    return struct.pack(f"={len(values)}q", *values)


def _sized(content):
    return _integers(len(content)) + content
