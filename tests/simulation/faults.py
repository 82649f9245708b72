"""Decides what goes wrong, and when. Each schedule has its own few kinds of fault, so that rare pairs meet often."""

from collections import Counter

MESSAGE_FAULTS = (
    *("lost request", "late request", "repeated request", "lost reply", "late reply", "lost hang-up"),
    *("repeated record", "slow disk or link", "engine error", "reward error"),
)
PROCESS_FAULTS = (
    *("crash", "power cut", "freeze", "freeze and replace", "replace", "stop"),
    *("partition", "clock jump", "full disk"),
)
CALM_AFTER_SECONDS = 3.0
_HAND_OFFS_IN_A_RUN = 120


class Faults:
    def __init__(self, world, cluster):
        self._world, self._cluster, self._random = world, cluster, world.random
        random = world.random
        self.fired, self.struck = Counter(), Counter()  # by kind; crashes, by hand-off
        self._chances = {
            kind: random.choice([0.02, 0.1]) for kind in random.sample(MESSAGE_FAULTS, random.randrange(5))
        }
        self._kinds = random.choices(["crash", *PROCESS_FAULTS], k=random.randint(1, 3))
        self._left, self._countdown = random.randint(1, 4), random.randint(1, _HAND_OFFS_IN_A_RUN)
        self._full_until = 0.0
        world.after(CALM_AFTER_SECONDS, self.calm)

    def calm(self):
        self._chances, self._left, self._full_until = {}, 0, 0.0

    def strikes(self, kind):
        if kind in self._chances and self._random.random() < self._chances[kind]:
            self.count(kind)
            return True
        return False

    def count(self, kind):
        self.fired[kind] += 1
        self._world.note(f"FAULT: {kind}")

    def latency(self):
        return self._random.random() * (0.1 if self.strikes("slow disk or link") else 0.002)

    def lateness(self):
        return self._random.random() * self._random.choice([0.05, 0.6])

    def disk_is_full(self):
        if full := self._world.now < self._full_until:
            self.count("write to a full disk")
        return full

    def hand_off(self, label):
        """The running process is about to pass something on, or has just been given it."""
        world = self._world
        if not world.thread:
            return
        world.check_alive()
        world.note(label)
        self._countdown -= 1
        if self._countdown == 0 and self._left:
            self._left -= 1
            self._countdown = self._random.randint(1, self._random.choice([8, 60]))
            here = world.thread.process
            victim = here if self._random.random() < 0.7 else self._random.choice(self._cluster.living())
            self._inflict(self._random.choice(self._kinds), victim)
            if here.dead:
                self.struck[f"{here.role} {label}"] += 1
            world.sleep(0)

    def _inflict(self, kind, victim):
        world, cluster, random = self._world, self._cluster, self._random
        self.fired[kind] += 1
        world.note(f"FAULT: {kind} ({victim.name})")
        if kind == "crash":
            victim.kill()
        if kind == "power cut":
            for process in cluster.living():
                process.kill()
            cluster.disk.lose_power(random.choice([0.0, 0.5]))
        if kind in ("freeze", "freeze and replace"):
            victim.thaws = world.now + random.uniform(0.05, 0.6)
        if kind in ("replace", "freeze and replace"):
            cluster.replace(victim)
        if kind == "stop":
            victim.loop.call_soon_threadsafe(victim.stop.set)
        if kind == "partition":
            victim.cut_off_until = world.now + random.uniform(0.2, 0.5)
        if kind == "clock jump":
            victim.skew += random.choice([0.3, 3600])
            victim.wall_skew += random.uniform(-1e5, 1e5)
            victim.loop.call_soon_threadsafe(lambda: None)
        if kind == "full disk":
            self._full_until = world.now + random.uniform(0.01, 0.2)
