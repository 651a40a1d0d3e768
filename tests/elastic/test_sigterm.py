"""SigtermWatch under real signals. Each story runs in an interpreter of its own, since it takes over SIGTERM."""

import signal
import subprocess
import sys
import textwrap

import pytest

from lighthouse_client import ConfigurationError
from lighthouse_client.sigterm import parse_signals

PRELUDE = """
import os, queue, signal, socket, threading
from lighthouse_client import ConfigurationError
from lighthouse_client.sigterm import SigtermWatch

heard = queue.Queue()
watch = SigtermWatch(lambda: heard.put(threading.current_thread()))

def terminate():
    signal.raise_signal(signal.SIGTERM)
"""


def run(story):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(story)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert not result.stderr, result.stderr
    return result.returncode, result.stdout.strip()


def test_every_watch_hears_each_signal_once_and_the_last_to_stop_gives_it_back():
    story = """
        also = queue.Queue()
        other = SigtermWatch(lambda: also.put(1))
        watch.start(), watch.start(), other.start()
        terminate()
        assert heard.get(timeout=30) is not threading.main_thread() and also.get(timeout=30)
        watch.stop(), watch.stop()
        terminate()
        also.get(timeout=30)
        other.stop()
        for thread in threading.enumerate()[1:]:
            thread.join()
        print(heard.qsize(), also.qsize(), signal.set_wakeup_fd(-1), flush=True)
        terminate()
    """
    assert run(story) == (-signal.SIGTERM, "0 0 -1")


def test_earlier_and_later_handlers_and_an_earlier_wakeup_descriptor_are_respected():
    story = """
        reader, writer = socket.socketpair()
        writer.setblocking(False), reader.settimeout(30)
        signal.set_wakeup_fd(writer.fileno())
        earlier = lambda *_: print("earlier")
        signal.signal(signal.SIGTERM, earlier)
        watch.start()
        terminate()
        assert heard.get(timeout=30) and reader.recv(9) == bytes([signal.SIGTERM])
        watch.stop()
        assert signal.getsignal(signal.SIGTERM) is earlier and signal.set_wakeup_fd(-1) == writer.fileno()

        watch.start()
        signal.signal(signal.SIGTERM, lambda *_: print("later"))
        terminate()
        assert heard.get(timeout=30)
        watch.stop()
        terminate()
    """
    assert run(story) == (0, "earlier\nlater\nlater")


def test_an_event_loop_that_takes_the_wakeup_descriptor_does_not_deafen_the_watch():
    story = """
        import asyncio
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, (woken := asyncio.Event()).set)
            terminate()
            heard.get(timeout=30)
            signal.raise_signal(signal.SIGUSR1)
            await woken.wait()
        watch.start()
        asyncio.run(main())
        terminate()
        heard.get(timeout=30)
    """
    assert run(story) == (0, "")


def test_a_forked_child_dies_of_sigterm_and_the_parent_hears_nothing():
    story = """
        watch.start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                threading.Event().wait(30)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        print(heard.qsize())
    """
    assert run(story) == (0, "0")


def test_another_thread_may_stop_a_watch_but_not_start_one():
    story = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            assert isinstance(pool.submit(watch.start).exception(), ConfigurationError)
            watch.start()
            pool.submit(watch.stop).result()
        terminate()
    """
    assert run(story) == (-signal.SIGTERM, "")


def test_a_watch_of_other_signals_hears_those_alone_and_gives_each_back():
    story = """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
        also = queue.Queue()
        other = SigtermWatch(lambda: also.put(1), ["usr1", signal.SIGINT])
        watch.start(), other.start()
        for number in (signal.SIGUSR1, signal.SIGINT):
            signal.raise_signal(number)
            also.get(timeout=30)
        terminate()
        heard.get(timeout=30)
        other.stop()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        print(heard.qsize(), also.qsize(), flush=True)
        signal.raise_signal(signal.SIGUSR1)
    """
    assert run(story) == (-signal.SIGUSR1, "0 0")


def test_signals_as_people_name_them():
    for given in ("SIGUSR1, term", ["10", signal.SIGTERM], {" usr1 ", 15}):
        assert parse_signals(given) == {signal.SIGUSR1, signal.SIGTERM}
    assert parse_signals(signal.SIGUSR2) == {signal.SIGUSR2}
    for given, message in (("USR3", "'USR3' is not a signal"), (0, "not a signal"), (9, "SIGKILL cannot")):
        with pytest.raises(ConfigurationError, match=message):
            parse_signals(given)
