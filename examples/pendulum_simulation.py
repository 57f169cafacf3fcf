"""The simulated hardware of pendulum_rig.py: an inverted pendulum whose physics run on the wall clock."""

import math
import random
import threading
import time


class SensorError(OSError):
    pass


def advance(angle, velocity, command, seconds):
    """The angle and the angular velocity after a short time."""
    velocity += (12 * math.sin(angle) + 6 * command - 0.3 * velocity) * seconds
    angle += velocity * seconds
    if abs(angle) > 0.5:  # The end stop.
        return math.copysign(0.5, angle), 0.0
    return angle, velocity


class Device:
    """It moves whether or not anyone is controlling it."""

    def __init__(self):
        self.lock = threading.Lock()  # For the physics alone. No command to the motor waits for it.
        self.angle = self.velocity = self.command = 0.0
        self.on = False
        self.unplugged = threading.Event()
        self.physics = threading.Thread(target=self.simulate, name="physics", daemon=True)
        self.physics.start()

    def home(self):
        """Stand the pendulum up, which switches the motor on."""
        with self.lock:
            self.angle, self.velocity = random.uniform(-0.03, 0.03), 0.0
        self.on = True

    def read(self):
        with self.lock:
            return self.angle, self.velocity

    def drive(self, command):
        self.command, self.on = command, True

    def motor_off(self):
        self.command, self.on = 0.0, False

    def unplug(self):
        self.unplugged.set()
        self.physics.join()

    def simulate(self):
        before = time.monotonic()
        while not self.unplugged.wait(0.002):
            now = time.monotonic()
            seconds, before = min(now - before, 0.02), now
            with self.lock:
                self.angle, self.velocity = advance(self.angle, self.velocity, self.command, seconds)


class FaultyDevice(Device):
    """In every 2,000 readings, one fails, and one hangs for longer than the env's idle_timeout."""

    readings = 0

    def read(self):
        self.readings += 1
        if self.readings % 2000 == 100:
            raise SensorError("the encoder did not answer")
        if self.readings % 2000 == 200:
            time.sleep(0.6)
        return super().read()
