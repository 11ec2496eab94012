"""A simulated BMC: OpenIPMI's ipmi_sim on loopback, which the real ipmitool reads.

`Bmc(folder)` is a healthy server's. `attach` gives it to an agent on this machine, and `qemu_options` to a guest.
The records follow chapter 43 of the IPMI 2.0 specification, and the states' numbers its chapter 42.
"""

import os
import shlex
import signal
import socket
import subprocess
import time

import pytest

from support.host import write
from support.parts import free_port, program

TEMPERATURE, FAN, POWER_SUPPLY, POWER_UNIT = 0x01, 0x04, 0x08, 0x09
# How a sensor is read, each followed by its states.
THRESHOLD = 0x01
SPECIFIC = 0x6F
PRESENT, FAILURE, PREDICTIVE, INPUT_LOST = range(4)
PRESENCE = 0x08
DEVICE_ABSENT, DEVICE_PRESENT = range(2)
REDUNDANCY = 0x0B
REDUNDANT, REDUNDANCY_LOST = range(2)

BOARD, SUPPLY_BAY, FAN_BAY = 7, 10, 30
WATTS, RPM = 6, 18
_STEP = 100
"""What one count of a reading stands for."""


class Sensor:
    def __init__(self, bmc, name, number, kind, reading, entity, unit):
        self.name, self.number, self._bmc, self._states = name, number, bmc, set()
        head = [0x20, 0, number, *entity, 0x7F, 0x68, kind, reading, 0xFF, 0x7F, 0xFF, 0x7F, 0x3F, 0x3F]
        if reading == THRESHOLD:
            self._record = 0x01, bytes([*head, 0, unit, 0, 0, _STEP, *bytes(22)])
        else:
            self._record = 0x02, bytes([*head, 0xC0, *bytes(10)])
        self._do("sensor_add", kind, reading)
        self.readable(True)

    def record(self):
        kind, body = self._record
        body += bytes([0xC0 | len(name := self.name.encode("latin-1"))]) + name
        return bytes([0, 0, 0x51, kind, len(body)]) + body

    def _do(self, command, *words):
        self._bmc.command(command, 0x20, 0, self.number, *words)

    def readable(self, scanning):
        no_events = ["none", *["0" * 15] * 4]
        self._do("sensor_set_event_support", "enable", "scanning" if scanning else "no-scanning", *no_events)

    def limits(self, lower_critical, lower_warning, upper_critical):
        limits, given = (0, upper_critical, 0, 0, lower_critical or 0, lower_warning), int(lower_critical is not None)
        self._do("sensor_set_threshold", "settable", f"0100{given}1", *(each // _STEP for each in limits))

    def value(self, figure):
        """The simulator compares it with the limits."""
        self._do("sensor_set_value", figure // _STEP, 0)

    def states(self, *asserted):
        """These and no others. They change one at a time."""
        for state in sorted(self._states ^ set(asserted), key=lambda each: each not in asserted):
            self._do("sensor_set_bit", state, int(state in asserted), 0)
        self._states = set(asserted)


class Bmc:
    """Has `fans` and `supplies`, with a redundancy sensor for each kind, unless it is `bare`."""

    def __init__(self, folder, bare=False):
        self.folder, self.port, self.guest_port, console = folder, free_port(), free_port(), free_port()
        self._console_port, self._commands = console, []
        self._numbers, self._ipmitool = iter(range(0x30, 0xFF)), program("ipmitool")
        settings = f"""
            name "bmc"
            console 127.0.0.1 {console}
            set_working_mc 0x20
            startlan 1
              addr 127.0.0.1 {self.port}
              priv_limit admin
              allowed_auths_admin none
              guid 000102030405060708090a0b0c0d0e0f
            endlan
            serial 15 127.0.0.1 {self.guest_port} codec VM
            startnow false
            user 2 true "test" "test" admin 63 none
        """
        start = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02\nmc_enable 0x20"
        write(folder, {"lan.conf": settings, "start.emu": start, "calls": b""})
        self._start()
        if not bare:
            self._equip()

    def _start(self):
        folder = self.folder
        argv = [program("ipmi_sim"), "-n", "-p", "-c", folder / "lan.conf", "-f", folder / "start.emu", "-s", folder]
        self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
        try:
            self._connect(self._console_port)
        except BaseException:
            self._process.kill()
            raise

    def _connect(self, port):
        deadline = time.monotonic() + 30
        while True:
            try:
                self._console = socket.create_connection(("127.0.0.1", port), timeout=30)
                break
            except ConnectionRefusedError:
                assert self._process.poll() is None, "ipmi_sim has ended"
                assert time.monotonic() < deadline, "ipmi_sim does not listen"
                time.sleep(0.01)
        self._reply()

    def _reply(self):
        reply = b""
        while not reply.endswith(b"> "):
            # The console echoes each character by itself, and would wait for delayed acknowledgements.
            self._console.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            reply += (more := self._console.recv(4096))
            assert more, "ipmi_sim has ended"
        return reply

    def _equip(self):
        self.fans = [self.add_fan(f"FAN{n}", (FAN_BAY, n)) for n in (1, 2, 3, 4)]
        self.supplies = [self.add(f"PS{n} Status", POWER_SUPPLY, SPECIFIC, [PRESENT], (SUPPLY_BAY, n)) for n in (1, 2)]
        self.fan_redundancy = self.add("Fan Redundancy", FAN, REDUNDANCY, [REDUNDANT])
        self.power_redundancy = self.add("PS Redundancy", POWER_UNIT, REDUNDANCY, [REDUNDANT])

    def command(self, *words):
        """One of ipmi_sim_cmd(5)."""
        self._console.sendall(" ".join(map(str, words)).encode() + b"\n")
        assert b"**" not in (reply := self._reply()), reply
        self._commands.append(words)

    def add(self, name, kind, reading, states=(), entity=(BOARD, 1), unit=0):
        sensor = Sensor(self, name, next(self._numbers), kind, reading, entity, unit)
        if reading != THRESHOLD:
            sensor.states(*states)
        self.command("main_sdr_add", 0x20, *sensor.record())
        return sensor

    def add_fan(self, name, entity=(BOARD, 1), rpm=9000):
        fan = self.add(name, FAN, THRESHOLD, entity=entity, unit=RPM)
        fan.limits(lower_critical=1000, lower_warning=2000, upper_critical=24_000)
        fan.value(rpm)
        return fan

    def unlist(self, sensor):
        """The BMC restarts, as after an update of its firmware, with no record of the sensor."""
        commands, self._commands = self._commands, []
        self.close()
        self._start()
        for words in commands:
            if words != ("main_sdr_add", 0x20, *sensor.record()):
                self.command(*words)

    @property
    def argv(self):
        """The real ipmitool, with the options that lead it here."""
        return [self._ipmitool, *f"-I lan -H 127.0.0.1 -p {self.port} -A NONE -U test -P test".split()]

    def ipmitool(self, *words):
        return subprocess.run([*self.argv, *words], capture_output=True, text=True, check=True, timeout=60).stdout

    def attach(self, host):
        """Give `host` the device. Returns the environment in which `ipmitool` reads this BMC."""
        calls = shlex.quote(str(self.folder / "calls"))
        script = f'#!/bin/sh\necho "$$ $*" >>{calls}\nexec {shlex.join(self.argv)} "$@"'
        write(self.folder, {"bin/ipmitool": script})
        (self.folder / "bin/ipmitool").chmod(0o755)
        write(host.root, {"dev/ipmi0": b""})
        return {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    @property
    def calls(self):
        """The process id and the arguments of each run of the attached ipmitool."""
        lines = (self.folder / "calls").read_text().splitlines()
        return [(int(pid), words) for pid, _, words in (line.partition(" ") for line in lines)]

    @property
    def running(self):
        return [pid for pid, _ in self.calls if os.access(f"/proc/{pid}", os.F_OK)]

    @property
    def qemu_options(self):
        """The guest gets /dev/ipmi0 once it has loaded ipmi_si and ipmi_devintf."""
        # QEMU 7.2 crashes if the socket is connected before the devices exist, as it is without `reconnect`.
        link = f"socket,id=bmc,host=127.0.0.1,port={self.guest_port},reconnect=1"
        return ["-chardev", link, "-device", "ipmi-bmc-extern,id=bmc0,chardev=bmc", "-device", "isa-ipmi-kcs,bmc=bmc0"]

    def hang(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._console.close()
        self._process.kill()
        self._process.wait()


@pytest.fixture
def bmc(tmp_path, host, monkeypatch):
    """Attached to `host`, for this process and those that it starts."""
    bmc = Bmc(tmp_path / "bmc")
    monkeypatch.setenv("PATH", bmc.attach(host)["PATH"])
    yield bmc
    bmc.close()
