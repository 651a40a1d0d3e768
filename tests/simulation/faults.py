"""What can go wrong. Each fault takes the world and a process, and arranges its own end."""


def _duration_s(world):
    return world.chance.choice([0.3, 2, 5, 9]) * world.chance.uniform(0.5, 1)


def _afflict(world, process, *counters, for_ever=False):
    def change(amount):
        process.troubled_at = world.loop.time()
        for counter in counters:
            setattr(process, counter, getattr(process, counter) + amount)
        if amount < 0:
            world.note(f"* {process.name} is free of {counters}")
            if process.seat:
                process.seat.finish()

    world.note(f"* {process.name} {counters}")
    change(1)
    if not for_ever:
        world.later(_duration_s(world), change, -1)


def _replace(world, process):
    world.later(_duration_s(world) / 2, world.start, world.chance.choice([process.name, None]))


def crash(world, process):
    world.note(f"* {process.name} crashes")
    if process.alive:
        process.exit()
        _replace(world, process)


def preempt(world, process):
    process.stopping = True
    _replace(world, process)
    world.later(3, lambda: None)


def freeze(world, process):
    _afflict(world, process, "freezes", for_ever=world.chance.random() < 0.2)


def hang(world, process):
    _afflict(world, process, "hangs", for_ever=world.chance.random() < 0.3)


def partition(world, process):
    _afflict(world, process, "cuts", "isolations")


def cut_from_lighthouse(world, process):
    _afflict(world, process, "cuts")


def join(world, process):
    world.start()


def lose_everyone(world, process):
    fault = world.chance.choice([crash, freeze, cut_from_lighthouse])
    for each in [each for each in world.processes if each.alive]:
        fault(world, each)
    for _ in range(world.chance.randrange(3)):
        world.start()


def split_a_collective(world, process):
    world.splits.append(world.chance.choice([crash, partition, freeze, lambda *_: None]))
    world.later(world.step_s, lambda: None)


def lose_and_repeat_calls(world, process):
    def change(amount):
        world.lossy, world.lossy_at = world.lossy + amount, world.loop.time()

    change(1)
    world.later(_duration_s(world), change, -1)


def stop_an_instance(world, process):
    instance = world.chance.choice(world.instances)
    instance.stop(drain=world.chance.random() < 0.3)
    world.later(_duration_s(world), instance.start)


def redis_outage(world, process, then=lambda: None):
    def end():
        world.redis.outages -= 1
        then()

    world.redis.outages += 1
    world.later(_duration_s(world) / 2, end)


def redis_loses_its_last_writes(world, process):
    roll_back = world.redis.snapshot()
    world.later(world.chance.uniform(0, 1), redis_outage, world, process, roll_back)
    if world.chance.random() < 0.5:
        crash(world, process)


def redis_is_wiped(world, process):
    world.redis.wipe()
    if world.chance.random() < 0.6:  # Otherwise an instance writes its copy back.
        for instance in world.instances:
            instance.stop(drain=False)
            world.later(world.chance.uniform(0.01, 0.5), instance.start)
        world.start()


FAULTS = (
    *(crash, crash, preempt, freeze, hang, partition, cut_from_lighthouse, join, lose_everyone),
    *(split_a_collective, split_a_collective, lose_and_repeat_calls),
    *(stop_an_instance, redis_outage, redis_loses_its_last_writes, redis_is_wiped),
)


def strike(world):
    fault, alive = world.chance.choice(FAULTS), [each for each in world.processes if each.alive]
    world.note(f"* {fault.__name__}")
    fault(world, world.chance.choice(alive or world.processes))
