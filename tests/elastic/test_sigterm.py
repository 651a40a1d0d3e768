"""SigtermWatch under real signals. Each story runs in an interpreter of its own, since it takes over SIGTERM."""

import signal
import subprocess
import sys
import textwrap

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
