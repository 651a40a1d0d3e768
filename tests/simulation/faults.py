"""What can go wrong. Each fault takes the world and a process, and arranges its own end."""

from lighthouse_client.protocol.ballot import Stop

WHIMS = ("discard", "discard", "break", "break in the step", "raise", "catch an error in the update")
FINISHES = ("finish", "finish", "finish, commit and break", "commit, finish and break")


def _duration_s(world):
    return world.chance.choice([0.3, 2, 5, 9]) * world.chance.uniform(0.5, 1)


def _nothing(*arguments):
    pass


def _in_a_commit(kind):
    return isinstance(kind, tuple)


def _let_collectives_end(process):
    for rank in process.ranks:
        if rank.seat:
            rank.seat.group.finish()


def _afflict(world, process, *counters, for_ever=False, for_s=None):
    def change(amount):
        process.troubled_at = world.loop.time()
        for counter in counters:
            setattr(process, counter, getattr(process, counter) + amount)
        if amount < 0:
            world.note(f"* {process.name} is free of {counters}")
            _let_collectives_end(process)

    world.note(f"* {process.name} {counters}")
    change(1)
    if not for_ever:
        world.later(for_s or _duration_s(world), change, -1)


def _replace(world, process):
    world.later(_duration_s(world) / 2, world.start, world.chance.choice([process.name, None]))


def crash(world, process):
    world.note(f"* {process.name} crashes")
    if process.alive:
        process.exit()
        _replace(world, process)


def restart_at_once(world, process):
    """The lighthouse hears of the new process before it misses the old."""
    process.cuts += 1
    process.exit()
    world.start(process.name)


def preempt(world, process):
    world.note(f"* {process.name} gets SIGTERM")
    process.request_stop(Stop.PREEMPTED)
    _replace(world, process)
    world.later(2, _nothing)


def preempt_the_job(world, process):
    world.operator.does(world.operator.order("preemption"))
    world.later(2, world.start)


def drift(world, process):
    """One rank's weights change. The replica may be told to stop just when the digests show it."""
    if world.job.config.digest_every:
        rank = world.chance.choice(process.ranks)
        world.note(f"* {process.name}/{rank.index} drifts")
        rank.memory = rank.memory._replace(drift=len(world.log))
        process.stops_when_odd = world.chance.random() < 0.4
        world.later(2, _nothing)


def break_the_disk(world, process):
    for each in world.chance.choice([[process], world.processes]):
        _afflict(world, each, "disk_faults")


def follow_a_whim(world, process, whims=WHIMS):
    whim = world.chance.choice(whims)
    for each in world.processes if world.chance.random() < 0.25 else [process]:
        world.note(f"* the script of {each.name} will {whim}")
        each.plan(whim)
    world.later(3 * world.job.step_s, _nothing)


def finish(world, process):
    follow_a_whim(world, process, FINISHES)


def spoil_a_gradient(world, process):
    follow_a_whim(world, process, ("meet a bad batch", "meet a hard batch", "edit the gradient"))


def compute_wrongly(world, process, factors=(1000.0, -1.0)):
    """From now on, in one process of the job."""
    if not any(each.gradient_factor != 1 for each in world.processes):
        process.gradient_factor = world.chance.choice(factors)
        world.note(f"* the gradients of {process.name} are times {process.gradient_factor}")
        world.later(10 * world.job.step_s, _nothing)


def raise_everywhere(world, process):
    for each in world.processes:
        each.plan("raise")
    world.later(3 * world.job.step_s, _nothing)


def freeze(world, process):
    _afflict(world, process, "freezes", for_ever=world.chance.random() < 0.2)


def hang(world, process):
    _afflict(world, process, "hangs", for_ever=world.chance.random() < 0.3)


def hang_everyone(world, process):
    for each in [each for each in world.processes if each.alive]:
        _afflict(world, each, "hangs", for_ever=True)


def straggle(world, process):
    """It stays slow. A newcomer may become the spare that takes its seat."""
    world.note(f"* {process.name} straggles")
    process.step_s = 3 * world.job.step_s
    if world.chance.random() < 0.5:
        world.start()


def break_a_link(world, process):
    """Two replicas reach the lighthouse, and all others, but not each other."""

    def mend():
        world.note(f"* {process.name} reaches {peer.name} again")
        world.bad_links.remove(link)
        world.links_mended_at.update(dict.fromkeys(link, world.loop.time()))
        _let_collectives_end(process)

    if peers := [each for each in world.processes if each.alive and each is not process]:
        peer = world.chance.choice(peers)
        world.note(f"* {process.name} cannot reach {peer.name}")
        world.bad_links.append(link := {process, peer})
        if world.chance.random() < 0.5:
            world.later(_duration_s(world), mend)


def partition(world, process):
    _afflict(world, process, "cuts", "isolations")


def cut_from_lighthouse(world, process):
    _afflict(world, process, "cuts")


def join(world, process):
    world.start()


def join_for_a_few_steps(world, process):
    """Its script has a lower total than the others'."""
    if not world.job.local_steps:
        total = process.ranks[0].memory.step + world.chance.randint(0, 5)
        world.start(total=min(total, world.job.total or total))


def lose_everyone(world, process):
    fault = world.chance.choice([crash, freeze, cut_from_lighthouse, preempt])
    for each in [each for each in world.processes if each.alive]:
        fault(world, each)
    for _ in range(world.chance.randrange(3)):
        world.start()


def cut_off_the_members(world, process):
    """They train on unheard, while newcomers resume from a checkpoint."""
    for_s = world.chance.uniform(4, 9)
    for each in [each for each in world.processes if each.alive]:
        _afflict(world, each, "cuts", for_s=for_s)
    world.start()


def split_a_collective(world, process):
    world.splits.append((_in_a_commit, world.chance.choice([crash, partition, freeze, _nothing])))
    world.later(3 * world.job.step_s, _nothing)


def fork_the_history(world, process):
    """One member commits a step alone and is cut off, so that the others do that step again."""
    for_s = world.chance.uniform(2.6, 4)
    world.splits.append((_in_a_commit, lambda world, lucky: _afflict(world, lucky, "cuts", "isolations", for_s=for_s)))
    world.later(5 * world.job.step_s, _nothing)


def split_a_roll_call(world, process):
    """One member goes on to train, and the others ask again at once. A newcomer comes meanwhile."""
    world.splits.append((lambda kind: kind == "roll call", _nothing))
    world.start()
    world.later(world.chance.uniform(1, 6) * world.job.step_s, world.start)


def split_a_step_of_a_newcomer(world, process):
    world.start()
    world.later(world.chance.uniform(2, 4) * world.job.step_s, split_a_collective, world, process)


def spoil_a_heal(world, process):
    """A newcomer comes, and the collectives in which it takes its seat go wrong."""
    world.start()
    for _ in range(world.chance.randint(1, 2)):
        then = world.chance.choice([crash, partition, _nothing, _nothing])
        world.splits.append((lambda kind: not _in_a_commit(kind) and world.chance.random() < 0.4, then))
    world.later(4 * world.job.step_s, _nothing)


def lose_and_repeat_calls(world, process):
    def change(amount):
        world.lossy, world.lossy_at = world.lossy + amount, world.loop.time()

    change(1)
    world.later(_duration_s(world), change, -1)


def stop_an_instance(world, process):
    instance = world.chance.choice(world.instances)
    instance.stop(drain=world.chance.random() < 0.3)
    world.later(_duration_s(world), instance.start)


def freeze_an_instance(world, process, *, for_s=None):
    """One at a time, and at times in a call to the store. Returns it, if it has frozen at once."""
    instance = world.chance.choice(world.instances)
    if not instance.service or world.freezes_an_instance:
        return None
    instance.freezes_in_a_sync = True
    if for_s or world.chance.random() < 0.5:
        instance.freeze()
    world.later(for_s or _duration_s(world), instance.thaw)
    return instance.frozen_at and instance


def _draw_order(world, process):
    """Its kind, its replica, and what the operator does once it has been answered."""
    kind = world.chance.choice(["reset", "reset", "drain", "kill", "preemption"])
    if kind != "reset":
        return kind, process.name, lambda: _replace(world, process)
    if stopped := world.chance.random() < 0.5:  # The operator ends the old run first, or else resets it as it trains.
        for each in world.processes:
            each.exit()
    return kind, None, lambda: [world.start() for _ in range(world.job.replicas if stopped else 1)]


def give_an_order(world, process):
    """Half of the time, the network loses and repeats calls meanwhile."""
    if world.chance.random() < 0.5:
        lose_and_repeat_calls(world, process)
    world.operator.does(world.operator.order(*_draw_order(world, process)))


def order_a_frozen_instance(world, process):
    """The order fails over, and the job goes on. Then the first instance thaws, and reads it."""
    if instance := freeze_an_instance(world, process, for_s=world.chance.uniform(3, 9)):
        operator, order = world.operator, _draw_order(world, process)
        operator.instance, keyed = world.instances.index(instance), world.chance.random() < 0.5
        operator.does(operator.order(*order) if keyed else operator.order_without_a_key(instance, *order))


def restore_an_old_snapshot(world, process):
    """The job may have no replica by then, so that only the instances know how far it got."""

    def crash_everyone():
        for each in [each for each in world.processes if each.alive]:
            each.exit()
            world.later(world.chance.uniform(0.5, 4), world.start, each.name)

    meanwhile = world.chance.choice([crash_everyone, _nothing])
    world.operator.does(world.operator.restore_a_backup(world.chance.uniform(1, 5), meanwhile))


def redis_outage(world, process, then=_nothing):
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


def forget_the_job(world, process):
    """No instance is left to write its copy back, and a newcomer may be the first to call."""
    world.redis.wipe()
    for instance in world.instances:
        instance.stop(drain=False)
        world.later(world.chance.uniform(0.01, 0.5), instance.start)
    world.start()


def forget_a_job_that_is_cut_off(world, process):
    """A newcomer begins at step 0, and then the members of the older history come back."""
    cut_off_the_members(world, process)
    forget_the_job(world, process)


FAULTS = (
    *(crash, crash, preempt, freeze, hang, partition, cut_from_lighthouse, join, lose_everyone),
    *(split_a_collective, split_a_step_of_a_newcomer, spoil_a_heal, split_a_roll_call, lose_and_repeat_calls),
    *(join_for_a_few_steps, preempt_the_job, drift, break_the_disk, follow_a_whim, follow_a_whim, finish),
    *(restart_at_once, fork_the_history, cut_off_the_members, forget_a_job_that_is_cut_off),
    *(stop_an_instance, redis_outage, redis_loses_its_last_writes, redis_is_wiped, forget_the_job),
    *(hang_everyone, straggle, break_a_link),
    *(freeze_an_instance, give_an_order, order_a_frozen_instance, restore_an_old_snapshot),
)
COMMIT_FAULTS = (spoil_a_gradient, spoil_a_gradient, compute_wrongly, raise_everywhere)


def strike(world):
    fault, alive = world.chance.choice(world.job.faults), [each for each in world.processes if each.alive]
    world.note(f"* {fault.__name__}")
    fault(world, world.chance.choice(alive or world.processes))
